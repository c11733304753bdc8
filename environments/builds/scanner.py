"""Looks an image's packages up in the operator's copy of the OSV advisories. Nothing leaves the machine."""

from django.conf import settings
from django.db import transaction
from msgspec.structs import replace

from environments.builds import osv, packages, tools
from environments.builds.outcomes import Done, Failed, with_images
from environments.builds.packages import Package
from environments.catalog.models import Finding, Image, Step, Template
from environments.guest.link import plain
from kimo.core.storage import objects

MOST_FINDINGS = 5000
MOST_NAMED = 5
# Programs that syft knows only by their bytes. No advisory names them.
UNLISTED = "generic"
SEVERITIES = Finding.Severity.values


def scan(template: Template) -> Done:
    findings: list[Finding] = []
    checked, unchecked, databases = set[Package](), set[Package](), osv.databases()
    with tools.bench(template) as bench:
        for image in template.image_list:
            listed = set(packages.listed_in(objects.get(image.sbom)))
            known = {each for each in listed if each.version and each.database in databases}
            checked, unchecked = checked | known, unchecked | (listed - known)
            findings += (
                [_finding(template, image, each) for each in osv.look_up(bench, known)] if known else []
            )
    findings.sort(key=lambda each: (not each.blocks, SEVERITIES.index(each.severity), each.package))
    with transaction.atomic():
        template.lock_or_raise()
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
        f"Packages checked: {len(checked)}",
        f"Findings: {found}, none blocking" if found else "No finding",
    ]
    said += [f"Not checked: {len(unchecked)}" + (gap and f". {gap}")] if unchecked else []
    return Done(
        ". ".join(said), with_images([replace(each, scanned=not gap) for each in template.image_list])
    )


def _finding(template: Template, image: Image, fault: osv.Fault) -> Finding:
    names = {name.lower() for name in (*fault.group.ids, *(fault.group.aliases or ()))}
    is_ignored = not names.isdisjoint(settings.SCAN_IGNORES)
    is_ignored |= "unfixed" in settings.SCAN_IGNORES and not fault.fixes
    is_bad = settings.SCAN_FAILS_ON in SEVERITIES[SEVERITIES.index(fault.severity) :]
    return Finding(
        template=template,
        image=image.given or image.pinned,
        ecosystem=plain(fault.package.ecosystem),
        package=plain(fault.package.name),
        version=plain(fault.package.version),
        advisory=plain(fault.group.ids[0]),
        severity=fault.severity,
        fixed_in=plain(", ".join(fault.fixes)),
        summary=plain(fault.advisories[0].summary or fault.advisories[0].details),
        blocks=is_bad and not is_ignored,
    )
