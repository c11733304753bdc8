"""A request that goes on to a workplace's guest, from the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial

from environments.controller.guests import GuestFailed
from environments.guest.client import Guest
from environments.guest.link import Unreachable
from environments.runs import reconciler
from environments.runs.models import ExecTarget
from kimo.core.api.waiting import MAX_WAIT_S
from kimo.core.db.connections import in_thread
from kimo.core.errors import InvalidTransition, NotReady, Unavailable
from kimo.core.scheduling.notifications import notifier

# How long a file call waits for an app that is starting, before it asks for a helper pod.
OWN_GUEST_S = 3

threads = ThreadPoolExecutor(4, "visit")


@asynccontextmanager
async def guest_connection(
    target: ExecTarget, *, is_activity: bool = True, for_files: bool = False
) -> AsyncIterator[Guest]:
    """Yield the workplace's guest, after waiting for it to start. The workplace is not idle meanwhile.

    With `for_files`, a helper pod stands in for a guest that is not to be had.
    """
    guest = await _await_guest(target, for_files)
    is_helper = guest == target.file_server
    keeping_up = asyncio.create_task(_keep_up(target, is_helper)) if is_activity else None
    try:
        yield guest
    except Unreachable:
        await in_thread(threads, target.want_guest)
        raise
    finally:
        if keeping_up:
            keeping_up.cancel()
    if is_activity:
        await _touch(target)


async def _await_guest(target: ExecTarget, for_files: bool) -> Guest:
    """Return a guest that answers, once there is one. Raises NotReady after MAX_WAIT_S."""
    began, has_waited = time.monotonic(), False
    async for _ in notifier.changes(target.pk, timeout_s=MAX_WAIT_S, poll_s=0.5):
        if has_waited:
            await in_thread(threads, target.refresh_from_db)
        find = partial(_file_guest_of, waited_s=time.monotonic() - began) if for_files else _guest_of
        guest = await in_thread(threads, find, target, has_waited)
        if guest and (guest != target.file_server or await _is_listening(guest)):
            return guest
        has_waited = True
    raise NotReady(f"The {target.kind} is not ready yet. {target.reason}.")


async def _is_listening(helper: Guest) -> bool:
    """Return whether the helper pod answers within about half a second: it runs before it listens."""
    began = time.monotonic()
    while not (boot := await helper.within(1).boot_if_any()) and time.monotonic() - began < 0.5:
        await asyncio.sleep(0.05)
    return bool(boot)


def _guest_of(target: ExecTarget, has_waited: bool) -> Guest | None:
    if has_waited and target.guest_problem and not target.guest_wanted_since:
        raise GuestFailed(f"{target.guest_problem}.")
    if target.state not in target.queue_states:
        raise InvalidTransition(f"This {target.kind} is {target.state}, so nothing in it can be reached.")
    return target.guest if reconciler.living_boot(target) else None


def _file_guest_of(target: ExecTarget, has_waited: bool, *, waited_s: float) -> Guest | None:
    """Return its own guest, or if its pod is not up and may never be, ask for a helper and return that."""
    may_come_up = target.takes_runs and not (target.last_logs or target.files_contact)
    if target.is_up or (may_come_up and waited_s < OWN_GUEST_S):
        return _guest_of(target, has_waited)
    if not target.may_use_file_server:
        return None if target.is_transitional else _guest_of(target, has_waited)
    target.want_file_server()
    return target.file_server


async def _keep_up(target: ExecTarget, is_helper: bool) -> None:
    while True:
        await asyncio.sleep(min(target.idle_s / 3, 5 if is_helper else 10))
        await _touch(target)
        if is_helper:
            with suppress(Unavailable):
                await in_thread(threads, target.refresh_from_db)
                await in_thread(threads, target.want_file_server)


async def _touch(target: ExecTarget) -> None:
    with suppress(Unavailable):
        await in_thread(threads, target.touch)
