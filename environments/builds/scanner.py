"""Looks an image's packages up in the operator's copy of the OSV advisories. Nothing leaves the machine."""

from django.conf import settings
from django.db import transaction
from msgspec.structs import replace

from environments.builds import osv, packages, tools
from environments.builds.outcomes import StepFailed, StepResult, image_columns
from environments.builds.packages import Package
from environments.catalog.models import BuildStep, Finding, PinnedImage, Template
from environments.guest.channel import sanitize
from kimo.core.storage import objects

MAX_FINDINGS = 5000
MAX_LISTED = 5  # How many blocking findings the error message names.
# syft's type for programs that it recognizes only by their bytes. No advisory names them.
GENERIC_ECOSYSTEM = "generic"
SEVERITIES = Finding.Severity.values


def scan(template: Template) -> StepResult:
    """Run the `scan` step: record the images' vulnerabilities. Raises `StepFailed` if one blocks."""
    findings: list[Finding] = []
    checked, unchecked, databases = set[Package](), set[Package](), osv.available_databases()
    with tools.open_runner(template) as runner:
        for image in template.image_list:
            listed = set(packages.parse_sbom(objects.get(image.sbom)))
            checkable = {each for each in listed if each.version and each.database in databases}
            checked, unchecked = checked | checkable, unchecked | (listed - checkable)
            if checkable:
                vulnerabilities = osv.find_vulnerabilities(runner, checkable)
                findings += [_build_finding(template, image, each) for each in vulnerabilities]
    findings.sort(key=lambda each: (not each.blocks, SEVERITIES.index(each.severity), each.package))
    with transaction.atomic():
        template.lock_or_raise()
        template.findings.all().delete()
        Finding.objects.bulk_create(findings[:MAX_FINDINGS])
    if blocking := [str(each) for each in findings if each.blocks]:
        more = f", and {len(blocking) - MAX_LISTED} more" if len(blocking) > MAX_LISTED else ""
        raise StepFailed(f"It has {', '.join(blocking[:MAX_LISTED])}{more}")
    return _summarize(template, len(findings), checked, unchecked)


def _summarize(
    template: Template, finding_count: int, checked: set[Package], unchecked: set[Package]
) -> StepResult:
    """Return the result of a scan with no blocking finding, which is "skipped" if nothing was checked.

    The images count as scanned only if some package was checked and no advisory database was missing.
    Otherwise, if the operator requires a scan, this raises `StepFailed`.
    """
    missing = sorted(
        {sanitize(each.database[:20]) for each in unchecked if each.version} - {GENERIC_ECOSYSTEM}
    )
    problem = f"KIMO_ADVISORIES has none for {', '.join(missing)}" if missing else ""
    if not (problem or checked):
        problem = "It lists no package that an advisory could name"
    if problem and "scan" in settings.REQUIRED_STEPS:
        raise StepFailed(f"The operator requires a scan. {problem}")
    if not checked:
        return StepResult(problem, state=BuildStep.State.SKIPPED)
    detail = f"Packages checked: {len(checked)}. "
    detail += f"Findings: {finding_count}, none blocking" if finding_count else "No finding"
    if unchecked:
        detail += f". Not checked: {len(unchecked)}" + (f". {problem}" if problem else "")
    images = [replace(image, scanned=not problem) for image in template.image_list]
    return StepResult(detail, image_columns(images))


def _build_finding(template: Template, image: PinnedImage, vulnerability: osv.Vulnerability) -> Finding:
    """Return an unsaved Finding, which blocks the build if it is severe enough and is not ignored."""
    names = {name.lower() for name in (*vulnerability.group.ids, *(vulnerability.group.aliases or ()))}
    is_ignored = not names.isdisjoint(settings.SCAN_IGNORES)
    is_ignored |= "unfixed" in settings.SCAN_IGNORES and not vulnerability.fixed_versions
    is_severe = settings.SCAN_FAILS_ON in SEVERITIES[SEVERITIES.index(vulnerability.severity) :]
    return Finding(
        template=template,
        image=image.given or image.pinned,
        ecosystem=sanitize(vulnerability.package.ecosystem),
        package=sanitize(vulnerability.package.name),
        version=sanitize(vulnerability.package.version),
        advisory=sanitize(vulnerability.group.ids[0]),
        severity=vulnerability.severity,
        fixed_in=sanitize(", ".join(vulnerability.fixed_versions)),
        summary=sanitize(vulnerability.advisories[0].summary or vulnerability.advisories[0].details),
        blocks=is_severe and not is_ignored,
    )
