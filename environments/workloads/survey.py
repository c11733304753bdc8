"""Lists the folders on the shared volume, with a helper pod, for a restore to compare with the rows."""

import re
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from django.conf import settings

from environments.controller import helper_pods, pod_actions
from environments.runtime import current
from environments.runtime.spec import Owner, PodSpec
from environments.runtime.storage import SESSIONS
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.db.ids import new_id

KIND = "survey"
# So many lines fit in a pod's log.
PAGE = 20_000
RUNTIME_PATIENCE_S = 20
ENTRY = re.compile(r"^\w+/([^/\n]+)/([0-9]{1,9}(?:\.part)?)$", re.M)
SESSION_ENTRY = re.compile(rf"^{SESSIONS}/([\w-]+)$", re.M)


class Survey(NamedTuple):
    """What is on the shared volume."""

    environments: dict[str, list[str]]
    """The names of each one's revisions, by its id."""
    sessions: set[str]
    """The ids of their workspaces."""


def survey() -> Survey:
    found = Survey(defaultdict(list), set())
    lines = 0
    while lines % PAGE == 0:
        owner = Owner(KIND, new_id("svy"), "")
        listing = _output_of(current.storage().survey(owner, skipping=lines, most=PAGE))
        for owner_id, name in ENTRY.findall(listing):
            found.environments[owner_id].append(name)
        found.sessions.update(SESSION_ENTRY.findall(listing))
        if not (more := len(listing.splitlines()) - 1):
            break
        lines += more
    return found


def wait_for_runtime() -> None:
    """The local node may have been started only a moment ago."""
    deadline = time.monotonic() + RUNTIME_PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(RuntimeUnavailable):
            current.workloads().list()
            return
        time.sleep(0.5)


def _output_of(job: PodSpec) -> str:
    """Run the helper pod to its end, delete it, and return its output. Raises RuntimeUnavailable if it fails."""
    runtime, deadline = current.workloads(), time.monotonic() + settings.START_DEADLINE_S
    try:
        while True:
            helper = helper_pods.run(job, runtime.list(job.ref.owner.id))
            if (
                helper.pod
                and helper.succeeded
                and (listing := runtime.logs(helper.pod, PAGE + 1)).endswith("end\n")
            ):
                return listing
            if helper.failed or time.monotonic() > deadline:
                raise RuntimeUnavailable(f"The workspaces cannot be listed. {helper.message}.")
            time.sleep(0.2)
    finally:
        with suppress(RuntimeUnavailable):  # Then the sweep removes it.
            for pod in runtime.list(job.ref.owner.id):
                pod_actions.delete_and_release(pod)
