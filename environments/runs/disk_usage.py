"""Measures workspaces, and on Kubernetes keeps them within their limits, which no kubelet does.

There a helper pod counts files while any may change: one for each user that workloads run as. Where no
volume is shared, each workload's guest counts. The local node measures and enforces the limits by itself.
"""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.utils import timezone

from environments.controller import guests, helper_pods, pod_actions
from environments.guest import bundle
from environments.guest.client import Guest
from environments.nodes.models import is_closed
from environments.runtime import current, storage
from environments.runtime.pod import Pod
from environments.runtime.spec import WORKSPACE_VARIABLE, Mount, Owner, PodRef, PodSpec
from environments.workloads import kinds
from environments.workloads.kinds import WorkspaceFolders
from kimo.core.db.connections import release_connection
from kimo.core.errors import KimoError
from kimo.core.models import installation_label

KIND = "disk"  # No controller has this name, so the watcher and the sweep leave these pods alone.
ROLE = "count"
INTERVAL_S = 5
# A pod can go on writing for its grace period after its workload has stopped.
MEASURED_AFTER_STOP = timedelta(seconds=60)
# Counting many files must leave the volume to the workloads most of the time.
REST_PER_SECOND_OF_WORK = 4
# A helper of this age that does not answer is replaced. It may have the token of an old secret key.
HELPER_START = timedelta(seconds=60)
# The size of a workspace that is nested too deeply to count. It is past any limit, and is not stored.
TOO_DEEP = sys.maxsize
GUESTS_AT_ONCE, GUEST_TIMEOUT_S = 50, 10

log = logging.getLogger(__name__)


class Measurer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._began_at: datetime | None = None
        self._rests_until = 0.0

    def run(self, key: str, actor: str) -> None:
        """Measure the workspaces that may have changed, unless a pass is under way or was long and recent."""
        if time.monotonic() < self._rests_until or not self._lock.acquire(blocking=False):
            return
        began_at, began = timezone.now(), time.monotonic()
        try:
            self._began_at = self._began_at or began_at
            if measure_all(self._began_at - MEASURED_AFTER_STOP, actor):
                self._began_at = began_at
        finally:
            self._rests_until = time.monotonic() + REST_PER_SECOND_OF_WORK * (time.monotonic() - began)
            self._lock.release()


def measure_all(since: datetime, actor: str) -> bool:
    """Record and limit the size of each workspace that may have changed. Returns whether none was missed."""
    stored = [kind.workspaces for kind in kinds.registry.values() if kind.workspaces]
    rows = [(each, row) for each in stored for row in each.changed_since(since)]
    folders = {row.pk: each.locate(row) for each, row in rows}
    release_connection()
    is_local = settings.RUNTIME == "local"
    if current.has_shared_volume():
        sizes = _measure_on_node(folders) if is_local else _measure_in_helpers(folders)
    else:
        running = {row.pk: row.guest for _, row in rows if row.is_up and row.guest}
        sizes = asyncio.run(_measure_in_guests(running, folders))
    for each, row in rows:
        if (size := sizes.get(row.pk)) is not None:
            if not is_local:
                each.enforce_limit(row, size, actor)
            if size not in (row.workspace_bytes, TOO_DEEP):
                type(row).objects.filter(pk=row.pk).update(workspace_bytes=size)
    return sizes.keys() == folders.keys() or not current.has_shared_volume()


def _measure_on_node(folders: Mapping[str, WorkspaceFolders]) -> dict[str, int]:
    """Return the bytes in each workload's folders by its id, as the local node counts them."""
    if not folders:
        return {}
    node: Any = current.workloads()
    by_path = node.measure_folders([path for each in folders.values() for path in each.paths])
    return {key: sum(by_path[path] for path in each.paths) for key, each in folders.items()}


async def _measure_in_guests(
    running: Mapping[str, Guest], folders: Mapping[str, WorkspaceFolders]
) -> dict[str, int]:
    """Return the bytes in each workload's workspace by its id, for those whose guests answer in time."""
    sizes, slots = dict[str, int](), asyncio.Semaphore(GUESTS_AT_ONCE)

    async def measure(key: str, limit: int) -> None:
        async with slots:
            with suppress(KimoError, TimeoutError):
                counted = await asyncio.wait_for(running[key].measure({"": limit}), GUEST_TIMEOUT_S)
                # The workload can replace its guest, so the count may be any number.
                sizes[key] = min(max(_add_up([counted.get("", 0)], limit), 0), TOO_DEEP)

    await asyncio.gather(*(measure(key, folders[key].max_bytes) for key in running))
    return sizes


def _measure_in_helpers(folders: Mapping[str, WorkspaceFolders]) -> dict[str, int]:
    """Run the helper pods that these folders need, and no others. Returns the sizes that they report."""
    owner = Owner(KIND, f"{KIND}-{installation_label()}", "")
    jobs = {user: _helper_spec(owner, user) for user in {each.user for each in folders.values()}}
    pods, refs = current.workloads().list(owner.id), {job.ref for job in jobs.values()}
    pod_actions.delete_and_release(*(pod for pod in pods if pod.ref not in refs))
    if not (pods or jobs):
        pod_actions.release_helpers(owner.id)
    sizes: dict[str, int] = {}
    for user, job in jobs.items():
        helper = helper_pods.run(job, pods).pod
        if helper and (helper.ended or is_closed(helper.node)):
            pod_actions.delete(helper)
        elif helper and helper.is_running:
            own = {key: each for key, each in folders.items() if each.user == user}
            sizes |= _ask_helper(helper, own)
    return sizes


def _helper_spec(owner: Owner, user: int) -> PodSpec:
    """Return the spec of the helper pod that measures workspaces as this Unix user."""
    spec = bundle.helper_pod_spec(PodRef(owner, f"{ROLE}-{user}"), Mount(WORKSPACE_VARIABLE, ""))
    return storage.as_user(spec, user)


measurer = Measurer()


def _ask_helper(helper: Pod, folders: Mapping[str, WorkspaceFolders]) -> dict[str, int]:
    """Return the bytes in each workload's folders by its id, or nothing if the helper does not answer."""
    release_connection()
    limits = {path: each.max_bytes for each in folders.values() for path in each.paths}
    try:
        by_path = asyncio.run(guests.wait_for_helper(helper).measure(limits))
    except KimoError as error:
        log.warning("Workspaces could not be measured: %s", error)
        if timezone.now() - helper.created_at > HELPER_START:
            pod_actions.delete(helper)
        return {}
    return {
        key: _add_up([by_path.get(path, 0) for path in each.paths], each.max_bytes)
        for key, each in folders.items()
    }


def _add_up(counts: list[int], limit: int) -> int:
    """Return the sum of the folders' counted bytes, or TOO_DEEP if one was nested too deeply to count."""
    return TOO_DEEP if limit + 1 in counts else sum(counts)  # A real count is never odd.
