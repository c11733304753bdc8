"""A request that goes on to a workplace's guest, from the event loop."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

from environments.control.guests import CannotStart
from environments.guest.client import Guest
from environments.guest.link import Unreachable
from environments.runs import reconciler
from environments.runs.models import Workplace
from kimo.core.api.waiting import MAX_WAIT_S, doorbells, rung
from kimo.core.database import in_thread
from kimo.core.errors import InvalidTransition, NotReady, Unavailable

threads = ThreadPoolExecutor(4, "visit")


@asynccontextmanager
async def visit(workplace: Workplace, *, is_activity: bool = True) -> AsyncIterator[Guest]:
    """Waits for one that is on its way up. While it lasts, the workplace is not idle."""
    guest = await _await_guest(workplace)
    keeping_up = asyncio.create_task(_keep_up(workplace)) if is_activity else None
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


async def _await_guest(workplace: Workplace) -> Guest:
    clock = asyncio.get_running_loop().time
    deadline, has_waited = clock() + MAX_WAIT_S, False
    with doorbells.bell_for(workplace.pk) as bell:
        while not (guest := await in_thread(threads, _guest_of, workplace, has_waited)):
            if clock() > deadline:
                raise NotReady(f"The {workplace.kind} is not ready yet. {workplace.reason}.")
            doorbells.listen()
            await rung(bell, 0.5)
            bell.clear()
            has_waited = True
    return guest


def _guest_of(workplace: Workplace, has_waited: bool) -> Guest | None:
    if has_waited:
        workplace.refresh_from_db()
        if workplace.guest_problem and not workplace.guest_wanted_since:
            raise CannotStart(f"{workplace.guest_problem}.")
    if workplace.state not in workplace.queue_states:
        raise InvalidTransition(
            f"This {workplace.kind} is {workplace.state}, so nothing in it can be reached."
        )
    return workplace.guest if reconciler.living_boot(workplace) else None


async def _keep_up(workplace: Workplace) -> None:
    while True:
        await asyncio.sleep(min(workplace.idle_s / 3, 10))
        await _touch(workplace)


async def _touch(workplace: Workplace) -> None:
    with suppress(Unavailable):
        await in_thread(threads, workplace.touch)
