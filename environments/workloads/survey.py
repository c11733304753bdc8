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
# The lines that one helper pod prints. More might not fit in its log.
PAGE_LINES = 20_000
RUNTIME_TIMEOUT_S = 20
REVISION_LINE = re.compile(r"^\w+/([^/\n]+)/([0-9]{1,9}(?:\.part)?)$", re.M)
SESSION_LINE = re.compile(rf"^{SESSIONS}/([\w-]+)$", re.M)


class StoredFolders(NamedTuple):
    """The folders on the shared volume."""

    environments: dict[str, list[str]]
    """The names of each environment's revisions, by the environment's id."""
    sessions: set[str]
    """The ids of the sessions' workspaces."""


def list_folders() -> StoredFolders:
    """Return the folders on the shared volume, read by helper pods in pages. Raises RuntimeUnavailable."""
    found = StoredFolders(defaultdict(list), set(current.volumes().list_workspaces()))
    lines = 0
    while current.has_shared_volume() and lines % PAGE_LINES == 0:
        owner = Owner(KIND, new_id("svy"), "")
        listing = _run_and_read_output(current.storage().list_folders(owner, offset=lines, limit=PAGE_LINES))
        for owner_id, name in REVISION_LINE.findall(listing):
            found.environments[owner_id].append(name)
        found.sessions.update(SESSION_LINE.findall(listing))
        if not (more := len(listing.splitlines()) - 1):
            break
        lines += more
    return found


def wait_for_runtime() -> None:
    """Wait until the runtime answers or a timeout passes, since the local node may have just started."""
    deadline = time.monotonic() + RUNTIME_TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(RuntimeUnavailable):
            current.workloads().list()
            return
        time.sleep(0.5)


def _run_and_read_output(job: PodSpec) -> str:
    """Run the helper pod to its end, delete it, and return its output. Raises RuntimeUnavailable."""
    runtime, deadline = current.workloads(), time.monotonic() + settings.START_DEADLINE_S
    try:
        while True:
            helper = helper_pods.run(job, runtime.list(job.ref.owner.id))
            listing = runtime.logs(helper.pod, PAGE_LINES + 1) if helper.pod and helper.succeeded else ""
            if listing.endswith("end\n"):
                return listing
            if helper.failed or time.monotonic() > deadline:
                raise RuntimeUnavailable(f"The workspaces cannot be listed. {helper.message}.")
            time.sleep(0.2)
    finally:
        with suppress(RuntimeUnavailable):  # Then the sweep removes it.
            pod_actions.delete_and_release(*runtime.list(job.ref.owner.id))
