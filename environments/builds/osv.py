"""What osv-scanner is asked, and what is made of its answer."""

import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec
from django.conf import settings
from msgspec import Struct

from environments.builds.outcomes import Failed
from environments.builds.packages import Package
from environments.builds.tools import Bench
from environments.catalog.models import Finding

Severity = Finding.Severity
COMMAND = ("osv-scanner", "scan", "source", "--offline", "--format=json", "--lockfile=osv-scanner:list.json")
LEAST_SCORES = {Severity.CRITICAL: 9, Severity.HIGH: 7, Severity.MEDIUM: 4, Severity.LOW: 0}
RATINGS = {"moderate": Severity.MEDIUM, "negligible": Severity.LOW, **{each.value: each for each in Severity}}


class Named(Struct):
    name: str = ""
    version: str = ""
    ecosystem: str = ""


class Range(Struct):
    type: str
    events: list[dict[str, str]]


class Affected(Struct):
    package: Named = msgspec.field(default_factory=Named)
    ranges: list[Range] = []


class Advisory(Struct):
    id: str
    summary: str = ""
    details: str = ""
    affected: list[Affected] = []
    severity: list[dict[str, Any]] = []
    database_specific: dict[str, Any] = {}


class Group(Struct):
    """Advisories that are about one fault."""

    ids: list[str]
    aliases: list[str] | None = None
    max_severity: str = ""


class Result(Struct):
    package: Named
    vulnerabilities: list[Advisory] = []
    groups: list[Group] = []


class Source(Struct):
    packages: list[Result]


class Report(Struct):
    results: list[Source]


class Fault(NamedTuple):
    package: Named
    group: Group
    advisories: list[Advisory]

    @property
    def severity(self) -> str:
        """By its CVSS score, or else by its author's word. Malware has neither."""
        if any(name.startswith("MAL-") for name in self.group.ids):
            return Severity.CRITICAL
        if score := self.group.max_severity:
            return next(severity for severity, least in LEAST_SCORES.items() if float(score) >= least)
        words = [each.database_specific.get("severity") for each in self.advisories]
        words += [rating.get("score") for each in self.advisories for rating in each.severity]
        return min(
            (RATINGS.get(str(word).lower(), Severity.UNKNOWN) for word in words), key=Severity.values.index
        )

    @property
    def fixes(self) -> list[str]:
        ours = _identity(self.package)
        affected = (each for advisory in self.advisories for each in advisory.affected)
        ranges = (span for each in affected if _identity(each.package) == ours for span in each.ranges)
        events = (event for span in ranges if span.type != "GIT" for event in span.events)
        return sorted({event["fixed"] for event in events if "fixed" in event})


def databases() -> set[str]:
    files = settings.ADVISORIES.glob("osv-scanner/*/all.zip") if settings.ADVISORIES else ()
    return {file.parent.name for file in files}


def look_up(bench: Bench, packages: Collection[Package]) -> Iterator[Fault]:
    listing = {"results": [{"packages": [{"package": each._asdict()} for each in sorted(packages)]}]}
    (bench.folder / "list.json").write_text(json.dumps(listing))
    env = {"OSV_SCANNER_LOCAL_DB_CACHE_DIRECTORY": str(settings.ADVISORIES)}
    answer = bench.run(*COMMAND, env=env, fine=(0, 1))
    if "could not load" in bench.complaints:  # With a finding as well, its exit code does not tell.
        raise Failed("A file in KIMO_ADVISORIES cannot be read")
    try:
        report = msgspec.json.decode(answer, type=Report)
    except msgspec.DecodeError as error:
        raise Failed(f"osv-scanner's answer cannot be read: {error}") from None
    for result in (result for source in report.results for result in source.packages):
        for group in result.groups:
            yield Fault(
                result.package, group, [each for each in result.vulnerabilities if each.id in group.ids]
            )


def _identity(package: Named) -> tuple[str, str]:
    """PyPI takes several spellings for one name."""
    return package.ecosystem, package.name.lower().replace("_", "-").replace(".", "-")
