"""Runs osv-scanner offline on a list of packages, and parses its report."""

import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec
from django.conf import settings
from msgspec import Struct

from environments.builds.outcomes import StepFailed
from environments.builds.packages import Package
from environments.builds.tools import ToolRunner
from environments.catalog.models import Finding

Severity = Finding.Severity
COMMAND = ("osv-scanner", "scan", "source", "--offline", "--format=json", "--lockfile=osv-scanner:list.json")
MIN_SCORES = {Severity.CRITICAL: 9, Severity.HIGH: 7, Severity.MEDIUM: 4, Severity.LOW: 0}
RATINGS = {"moderate": Severity.MEDIUM, "negligible": Severity.LOW, **{each.value: each for each in Severity}}


class OsvPackage(Struct):
    name: str = ""
    version: str = ""
    ecosystem: str = ""


class VersionRange(Struct):
    type: str
    events: list[dict[str, str]]


class AffectedPackage(Struct):
    package: OsvPackage = msgspec.field(default_factory=OsvPackage)
    ranges: list[VersionRange] = []


class Advisory(Struct):
    id: str
    summary: str = ""
    details: str = ""
    affected: list[AffectedPackage] = []
    severity: list[dict[str, Any]] = []
    database_specific: dict[str, Any] = {}


class AdvisoryGroup(Struct):
    """The ids of advisories that describe the same vulnerability."""

    ids: list[str]
    aliases: list[str] | None = None
    max_severity: str = ""


class PackageResult(Struct):
    package: OsvPackage
    vulnerabilities: list[Advisory] = []
    groups: list[AdvisoryGroup] = []


class SourceResult(Struct):
    packages: list[PackageResult]


class ScanReport(Struct):
    results: list[SourceResult]


class Vulnerability(NamedTuple):
    package: OsvPackage
    group: AdvisoryGroup
    advisories: list[Advisory]

    @property
    def severity(self) -> str:
        """Return the severity by CVSS score, or else the advisories' worst rating. Malware is critical."""
        if any(name.startswith("MAL-") for name in self.group.ids):
            return Severity.CRITICAL
        if score := self.group.max_severity:
            return next(severity for severity, minimum in MIN_SCORES.items() if float(score) >= minimum)
        ratings = [each.database_specific.get("severity") for each in self.advisories]
        ratings += [rating.get("score") for each in self.advisories for rating in each.severity]
        severities = [RATINGS.get(str(rating).lower(), Severity.UNKNOWN) for rating in ratings]
        return min(severities, key=Severity.values.index)

    @property
    def fixed_versions(self) -> list[str]:
        """Return the versions of this package that the advisories list as fixed, leaving out git commits."""
        key = _package_key(self.package)
        affected = (each for advisory in self.advisories for each in advisory.affected)
        ranges = (span for each in affected if _package_key(each.package) == key for span in each.ranges)
        events = (event for span in ranges if span.type != "GIT" for event in span.events)
        return sorted({event["fixed"] for event in events if "fixed" in event})


def available_databases() -> set[str]:
    """Return the ecosystems for which KIMO_ADVISORIES has an advisory database."""
    files = settings.ADVISORIES.glob("osv-scanner/*/all.zip") if settings.ADVISORIES else ()
    return {file.parent.name for file in files}


def find_vulnerabilities(runner: ToolRunner, packages: Collection[Package]) -> Iterator[Vulnerability]:
    """Yield the packages' vulnerabilities. Raises `StepFailed` if a database or the report is unreadable."""
    listing = {"results": [{"packages": [{"package": each._asdict()} for each in sorted(packages)]}]}
    (runner.folder / "list.json").write_text(json.dumps(listing))
    env = {"OSV_SCANNER_LOCAL_DB_CACHE_DIRECTORY": str(settings.ADVISORIES)}
    output = runner.run(*COMMAND, env=env, ok_codes=(0, 1))
    if "could not load" in runner.stderr:  # The exit code hides this error if there is also a finding.
        raise StepFailed("A file in KIMO_ADVISORIES cannot be read")
    try:
        report = msgspec.json.decode(output, type=ScanReport)
    except msgspec.DecodeError as error:
        raise StepFailed(f"osv-scanner's report cannot be read: {error}") from None
    for result in (result for source in report.results for result in source.packages):
        for group in result.groups:
            advisories = [advisory for advisory in result.vulnerabilities if advisory.id in group.ids]
            yield Vulnerability(result.package, group, advisories)


def _package_key(package: OsvPackage) -> tuple[str, str]:
    """Return the package's ecosystem and normalized name, since PyPI accepts several spellings of a name."""
    return package.ecosystem, package.name.lower().replace("_", "-").replace(".", "-")
