"""A request that goes on to a workplace's guest, from the event loop."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial

from environments.controller.guests import CannotStart
from environments.guest.client import Guest
from environments.guest.link import Unreachable
from environments.runs import reconciler
from environments.runs.models import Workplace
from kimo.core.api.waiting import MAX_WAIT_S, doorbells, rung
from kimo.core.db.connections import in_thread
from kimo.core.errors import InvalidTransition, NotReady, Unavailable

# How long a file call waits for an app that is starting, before it asks for a helper pod.
OWN_GUEST_S = 3

threads = ThreadPoolExecutor(4, "visit")


@asynccontextmanager
async def visit(
    workplace: Workplace, *, is_activity: bool = True, for_files: bool = False
) -> AsyncIterator[Guest]:
    """Yield the workplace's guest, after waiting for it to start. The workplace is not idle meanwhile.

    With `for_files`, a helper pod stands in for a guest that is not to be had.
    """
    guest = await _await_guest(workplace, for_files)
    is_helper = guest == workplace.file_server
    keeping_up = asyncio.create_task(_keep_up(workplace, is_helper)) if is_activity else None
    try:
        yield guest
    except Unreachable:
        await in_thread(threads, workplace.want_guest)
        raise
    finally:
        if keeping_up:
            keeping_up.cancel()
    if is_activity:
        await _touch(workplace)


async def _await_guest(workplace: Workplace, for_files: bool) -> Guest:
    clock = asyncio.get_running_loop().time
    began, has_waited = clock(), False
    with doorbells.bell_for(workplace.pk) as bell:
        while True:
            find = partial(_file_guest_of, waited_s=clock() - began) if for_files else _guest_of
            guest = await in_thread(threads, find, workplace, has_waited)
            # A helper pod runs a moment before it listens.
            if guest and (guest != workplace.file_server or await guest.within(1).boot_if_any()):
                return guest
            if clock() - began > MAX_WAIT_S:
                raise NotReady(f"The {workplace.kind} is not ready yet. {workplace.reason}.")
            doorbells.listen()
            await rung(bell, 0.05 if guest else 0.5)
            bell.clear()
            await in_thread(threads, workplace.refresh_from_db)
            has_waited = True


def _guest_of(workplace: Workplace, has_waited: bool) -> Guest | None:
    if has_waited and workplace.guest_problem and not workplace.guest_wanted_since:
        raise CannotStart(f"{workplace.guest_problem}.")
    if workplace.state not in workplace.queue_states:
        raise InvalidTransition(
            f"This {workplace.kind} is {workplace.state}, so nothing in it can be reached."
        )
    return workplace.guest if reconciler.living_boot(workplace) else None


def _file_guest_of(workplace: Workplace, has_waited: bool, *, waited_s: float) -> Guest | None:
    """Return its own guest, or if its pod is not up and may never be, ask for a helper and return that."""
    may_come_up = workplace.takes_runs and not (workplace.last_logs or workplace.files_contact)
    if workplace.is_up or (may_come_up and waited_s < OWN_GUEST_S):
        return _guest_of(workplace, has_waited)
    if not workplace.may_use_file_server:
        return None if workplace.passing else _guest_of(workplace, has_waited)
    workplace.want_file_server()
    return workplace.file_server


async def _keep_up(workplace: Workplace, is_helper: bool) -> None:
    while True:
        await asyncio.sleep(min(workplace.idle_s / 3, 5 if is_helper else 10))
        await _touch(workplace)
        if is_helper:
            with suppress(Unavailable):
                await in_thread(threads, workplace.refresh_from_db)
                await in_thread(threads, workplace.want_file_server)


async def _touch(workplace: Workplace) -> None:
    with suppress(Unavailable):
        await in_thread(threads, workplace.touch)
