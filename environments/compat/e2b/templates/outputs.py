"""Describes builds and templates as E2B's API does."""

import math
import re
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.db.models import Count, Max

from billing.tiers import Tier, get_tier
from environments.catalog import lifecycle as catalog
from environments.catalog import logs
from environments.catalog.models import BuildStep, Template
from environments.compat.e2b.outputs import ENVD_VERSION
from environments.compat.e2b.templates import names
from environments.compat.e2b.templates.models import TagAssignment, TemplateBuild
from environments.compat.e2b.templates.recipes import FIRST_SCRIPT, LAST_SCRIPT
from environments.kinds.sandboxes.models import Session
from kimo.core.errors import Invalid

State = Template.State
STATES_BY_STATUS = {"building": [State.BUILDING], "ready": names.BUILT_STATES, "error": [State.FAILED]}
MAX_LINES_PER_ANSWER = 5000
LINES_IN_A_FAILURE = 12
SCRIPT_NAME = rf"(\d{{1,3}}|{FIRST_SCRIPT}|{LAST_SCRIPT})"
FAILED_SCRIPT = re.compile(rf"kimo-build/{SCRIPT_NAME}\.sh")
SCRIPT_HEADING = re.compile(rf"\[{SCRIPT_NAME}\] ")
# These lines of buildah's only repeat what the scripts' headings say.
BUILDAH_PROGRESS = re.compile(rb"STEP \d+/\d+: ")


def dump_status(build: TemplateBuild, offset: int) -> dict[str, Any]:
    """Return the build's status, its log from that line on, and if it has failed, where and why."""
    version = build.version
    lines = [
        each for each in (logs.read_lines(version) if version else []) if not BUILDAH_PROGRESS.match(each[1])
    ]
    entries = [_dump_line(*line) for line in lines[offset : offset + MAX_LINES_PER_ANSWER]]
    status = {"templateID": build.name, "buildID": build.pk, "status": _status_of(version)}
    if version and version.state == State.FAILED:
        step = _find_failed_step(version, [line for _, line in lines])
        last_entries = [_dump_line(*line) for line in lines[-LINES_IN_A_FAILURE:]]
        message = "\n".join([_describe_failure(build, step), *(each["message"] for each in last_entries)])
        return status | {
            "logs": [],
            "logEntries": entries,
            "reason": {"message": message, "step": step, "logEntries": last_entries},
        }
    return status | {"logs": [], "logEntries": entries}


def dump_request(build: TemplateBuild) -> dict[str, Any]:
    """Return a build that waits for its steps, with the fields that any version of the SDK requires."""
    times = {"createdAt": build.created_at, "updatedAt": build.created_at}
    described = _dump_name(build.organization_id, build.name, build.given_name) | _dump_size(build.tier or 1)
    return described | times | {"buildID": build.pk, "tags": build.tags, "buildStatus": "waiting"}


def dump_template(ready: Template) -> dict[str, Any]:
    """Return the template whose ready version this is, with the build that its plain name means."""
    build = ready.e2b_builds.first()
    described = _dump_name(ready.organization_id, ready.name, build.given_name if build else ready.name)
    first = names.versions_of(ready.organization_id, ready.name).earliest("created_at")
    shown = ready
    with suppress(Invalid):  # It has no default tag.
        shown = names.resolve(ready.organization_id, ready.name)
        described["defaultBuild"] = _dump_version(shown) | {"buildID": names.build_id_of(shown)}
    times = {"createdAt": first.created_at, "updatedAt": ready.changed_at}
    status = {"buildID": names.build_id_of(shown), "buildStatus": "ready"}
    return described | _dump_size(shown.definition.tier) | times | status


def dump_build(build: TemplateBuild) -> dict[str, Any]:
    waiting = _dump_size(build.tier or 1) | {"status": "waiting", "updatedAt": build.created_at}
    tags = [
        each.tag
        for each in names.current_tags(build.organization_id, build.name)
        if each.build_id == build.pk
    ]
    described = _dump_version(build.version) if build.version else waiting
    return described | {"buildID": build.pk, "createdAt": build.created_at, "tags": tags}


def dump_tag(assignment: TagAssignment) -> dict[str, Any]:
    return {"tag": assignment.tag, "buildID": assignment.build_id, "createdAt": assignment.assigned_at}


def _status_of(version: Template | None) -> str:
    found = (status for status, states in STATES_BY_STATUS.items() if version and version.state in states)
    return next(found, "waiting")


def _dump_line(written_at: datetime, line: bytes) -> dict[str, Any]:
    """Return a log entry. Of a progress bar that has redrawn its line, only the last state is kept."""
    text = line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
    return {"timestamp": written_at, "level": "info", "message": text}


def _find_failed_step(version: Template, lines: list[bytes]) -> str:
    """Return the SDK's name for the step at which the version has failed."""
    scripts_run_in = "build" if version.definition.containerfile else "setup"
    if not any(
        each.name == scripts_run_in and each.state == BuildStep.State.FAILED for each in version.steps
    ):
        return LAST_SCRIPT
    if named := FAILED_SCRIPT.search(version.reason):
        return named[1]
    headings = (SCRIPT_HEADING.match(line[:20].decode(errors="replace")) for line in reversed(lines))
    return next((heading[1] for heading in headings if heading), FIRST_SCRIPT)


def _describe_failure(build: TemplateBuild, step: str) -> str:
    """Return a line that names the failed step, or else gives the version's reason."""
    assert build.version
    summaries = (build.stored_recipe or {})["summaries"]
    if step.isdecimal() and 0 < int(step) <= len(summaries) and FAILED_SCRIPT.search(build.version.reason):
        return f"Step {step} has failed: {summaries[int(step) - 1]}"
    return build.version.reason


def _dump_name(organization_id: str, name: str, given_name: str) -> dict[str, Any]:
    sessions = Session.objects.filter(template__in=names.versions_of(organization_id, name))
    return {
        "templateID": name,
        "names": [given_name],
        "aliases": [given_name],
        "public": False,
        "isDefault": name in (catalog.BASE, catalog.CODE_INTERPRETER),
        "createdBy": None,
        "buildCount": names.versions_of(organization_id, name).count(),
        **sessions.aggregate(spawnCount=Count("*"), lastSpawnedAt=Max("created_at")),
    }


def _dump_version(version: Template) -> dict[str, Any]:
    times = {"createdAt": version.created_at, "updatedAt": version.changed_at}
    if ending := version.trace.filter(source=State.BUILDING).first():
        times["finishedAt"] = ending.at
    return _dump_size(version.definition.tier) | times | {"status": _status_of(version)}


def _dump_size(number: int) -> dict[str, Any]:
    tier = Tier(0, 0, 0)
    with suppress(Invalid):  # The operator has removed the tier.
        tier = get_tier(number)
    size = {"cpuCount": math.ceil(tier.cpu), "memoryMB": tier.memory_mib, "diskSizeMB": tier.disk_mib}
    return size | {"envdVersion": ENVD_VERSION}
