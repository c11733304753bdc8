"""Looks an image's packages up in the operator's copy of the OSV advisories. Nothing leaves the machine."""

import json
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.db import transaction
from msgspec.structs import replace

from environments.builds import packages, tools
from environments.builds.outcomes import Done, Failed, with_images
from environments.builds.packages import Package
from environments.catalog.models import Finding, Image, Step, Template
from environments.guest.link import plain
from kimo.core import objects

MOST_FINDINGS = 5000
MOST_NAMED = 5
# Programs that syft knows only by their bytes. No advisory names them.
UNLISTED = "generic"
Severity = Finding.Severity
LEAST_SCORES = {Severity.CRITICAL: 9, Severity.HIGH: 7, Severity.MEDIUM: 4, Severity.LOW: 0}
RATINGS = {"moderate": Severity.MEDIUM, "negligible": Severity.LOW, **{each.value: each for each in Severity}}


def scan(template: Template) -> Done:
    findings: list[Finding] = []
    checked, unchecked, databases = set[Package](), set[Package](), _databases()
    with tools.bench(template) as bench:
        for image in template.image_list:
            listed = set(packages.listed_in(objects.get(image.sbom)))
            known = {each for each in listed if each.version and each.database in databases}
            checked, unchecked = checked | known, unchecked | (listed - known)
            findings += _look_up(bench, image, known)
    findings.sort(key=lambda each: (not each.blocks, Severity.values.index(each.severity), each.package))
    with transaction.atomic():
        template.hold_row()
        template.findings.all().delete()
        Finding.objects.bulk_create(findings[:MOST_FINDINGS])
    if blocking := [str(each) for each in findings if each.blocks]:
        more = f", and {len(blocking) - MOST_NAMED} more" if len(blocking) > MOST_NAMED else ""
        raise Failed(f"It has {', '.join(blocking[:MOST_NAMED])}{more}")
    return _outcome(template, len(findings), checked, unchecked)


def _outcome(template: Template, found: int, checked: set[Package], unchecked: set[Package]) -> Done:
    """What could not be looked up is never shown as having passed."""
    lacking = sorted({plain(each.database[:20]) for each in unchecked if each.version} - {UNLISTED})
    gap = f"KIMO_ADVISORIES has none for {', '.join(lacking)}" if lacking else ""
    if not (gap or checked):
        gap = "It lists no package that an advisory could name"
    if gap and "scan" in settings.REQUIRED_STEPS:
        raise Failed(f"The operator requires a scan. {gap}")
    if not checked:
        return Done(gap, state=Step.State.SKIPPED)
    said = [
        f"{len(checked)} packages checked",
        f"{found} findings, of which none blocks" if found else "No finding",
    ]
    said += [f"{len(unchecked)} not checked" + (gap and f": {gap}")] if unchecked else []
    return Done(
        ". ".join(said), with_images([replace(each, scanned=not gap) for each in template.image_list])
    )


def _databases() -> set[str]:
    files = settings.ADVISORIES.glob("osv-scanner/*/all.zip") if settings.ADVISORIES else ()
    return {file.parent.name for file in files}


def _look_up(bench: tools.Bench, image: Image, wanted: set[Package]) -> Iterator[Finding]:
    if not wanted:
        return
    listing = {"results": [{"packages": [{"package": each._asdict()} for each in sorted(wanted)]}]}
    (bench.folder / "packages.json").write_text(json.dumps(listing))
    command = (
        "osv-scanner",
        "scan",
        "source",
        "--offline",
        "--format=json",
        "--lockfile=osv-scanner:packages.json",
    )
    answer = bench.run(
        *command, fine=(0, 1), env={"OSV_SCANNER_LOCAL_DB_CACHE_DIRECTORY": str(settings.ADVISORIES)}
    )
    if "could not load" in bench.complaints:  # With a finding as well, its exit code does not tell.
        raise Failed("A file in KIMO_ADVISORIES cannot be read")
    for result in json.loads(answer)["results"]:
        for affected in result["packages"]:
            for group in affected.get("groups", ()):
                advisories = [each for each in affected["vulnerabilities"] if each["id"] in group["ids"]]
                yield _finding(
                    bench.template,
                    image,
                    Package(*map(affected["package"].get, Package._fields)),
                    group,
                    advisories,
                )


def _finding(
    template: Template, image: Image, package: Package, group: Any, advisories: list[Any]
) -> Finding:
    severity, fixes = _severity(group, advisories), _fixes(package, advisories)
    names = {name.lower() for name in (*group["ids"], *(group.get("aliases") or ()))} | (
        set() if fixes else {"unfixed"}
    )
    is_bad = settings.SCAN_FAILS_ON in Severity.values[Severity.values.index(severity) :]
    return Finding(
        template=template,
        image=image.given or image.pinned,
        ecosystem=plain(package.ecosystem),
        package=plain(package.name),
        version=plain(package.version),
        advisory=plain(group["ids"][0]),
        severity=severity,
        fixed_in=plain(", ".join(fixes)),
        summary=plain(advisories[0].get("summary") or advisories[0].get("details", "")),
        blocks=is_bad and names.isdisjoint(settings.SCAN_IGNORES),
    )


def _severity(group: Any, advisories: list[Any]) -> str:
    """By its CVSS score, or else by its author's word. Malware has neither."""
    if any(name.startswith("MAL-") for name in group["ids"]):
        return Severity.CRITICAL
    if score := group.get("max_severity"):
        return next(severity for severity, least in LEAST_SCORES.items() if float(score) >= least)
    words = [each.get("database_specific", {}).get("severity") for each in advisories]
    words += [rating.get("score") for each in advisories for rating in each.get("severity", ())]
    rated = (RATINGS.get(str(word).lower(), Severity.UNKNOWN) for word in words)
    return min(rated, key=Severity.values.index)


def _fixes(package: Package, advisories: list[Any]) -> list[str]:
    def is_ours(affected: Any) -> bool:
        named = affected.get("package", {})
        return (
            named.get("ecosystem") == package.ecosystem
            and named.get("name", "").lower() == package.name.lower()
        )

    ranges = (
        each
        for advisory in advisories
        for affected in filter(is_ours, advisory["affected"])
        for each in affected.get("ranges", ())
    )
    return sorted(
        {
            event["fixed"]
            for each in ranges
            if each["type"] != "GIT"
            for event in each["events"]
            if "fixed" in event
        }
    )
