"""Finds the guest for an API request, from the event loop, and keeps its workload awake meanwhile."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from environments.controller.guests import GuestFailed, is_listening
from environments.guest.channel import OnlyOneUser, Unreachable
from environments.guest.client import Guest
from environments.runs import reconciler
from environments.runs.models import ExecTarget
from environments.runs.users import explain_single_user
from kimo.core.api.waiting import MAX_WAIT_S
from kimo.core.db.connections import in_thread
from kimo.core.errors import InvalidTransition, NotReady, Unavailable
from kimo.core.scheduling.fairness import FairExecutor
from kimo.core.scheduling.notifications import notifier

# How long a file call waits for an app that is starting, before it asks for a helper pod.
OWN_GUEST_WAIT_S = 3

threads = FairExecutor(4, "guest")


@asynccontextmanager
async def guest_connection(
    target: ExecTarget, *, is_activity: bool = True, for_files: bool = False, user: str = ""
) -> AsyncIterator[Guest]:
    """Yield the workload's guest, once it has started. With `is_activity`, keep the workload awake.

    With `for_files`, a helper pod may stand in for the guest. Commands and file calls are `user`'s, or the
    default user's. Raises NotReady if the wait takes too long.
    """
    guest = await _wait_for_guest(target, for_files and not user)
    is_helper = guest == target.file_server
    keep_awake = asyncio.create_task(_keep_awake(target, is_helper)) if is_activity else None
    try:
        yield guest.as_user(user)
    except OnlyOneUser as error:
        raise OnlyOneUser(f"{error.message}. {await in_thread(threads, explain_single_user)}.") from None
    except Unreachable:
        await in_thread(threads, target.request_guest)
        raise
    finally:
        if keep_awake:
            keep_awake.cancel()
    if is_activity:
        await _touch(target)


async def _wait_for_guest(target: ExecTarget, for_files: bool) -> Guest:
    """Poll until there is a guest, or a helper pod that listens. Raises NotReady after MAX_WAIT_S."""
    began, has_waited = time.monotonic(), False
    async for _ in notifier.changes(target.pk, timeout_s=MAX_WAIT_S, poll_s=0.5):
        if has_waited:
            await in_thread(threads, target.refresh_from_db)
        find = partial(_find_file_guest, waited_s=time.monotonic() - began) if for_files else _find_guest
        guest = await in_thread(threads, find, target, has_waited)
        if guest and (guest != target.file_server or await is_listening(guest, timeout_s=0.5)):
            return guest
        has_waited = True
    raise NotReady(f"The {target.kind} is not ready yet. {target.reason}.")


def _find_guest(target: ExecTarget, has_waited: bool) -> Guest | None:
    """Return the workload's guest, or else ask for one to be started and return None.

    Raises GuestFailed if a start that was waited for has failed, and InvalidTransition if no pod is coming.
    """
    if has_waited and target.guest_problem and not target.guest_wanted_since:
        raise GuestFailed(f"{target.guest_problem}.")
    if target.state not in target.queue_states:
        raise InvalidTransition(f"This {target.kind} is {target.state}, so nothing in it can be reached.")
    return target.guest if reconciler.find_live_boot(target) else None


def _find_file_guest(target: ExecTarget, has_waited: bool, *, waited_s: float) -> Guest | None:
    """Return the guest for a file call, or None if the caller must wait.

    That is the workload's own if its pod is up or may be soon. Otherwise request a helper pod, if allowed.
    """
    may_start = target.accepts_runs and not (target.last_logs or target.files_contact)
    if target.is_up or (may_start and waited_s < OWN_GUEST_WAIT_S):
        return _find_guest(target, has_waited)
    if not target.may_use_file_server:
        return None if target.is_transitional else _find_guest(target, has_waited)
    target.request_file_server()
    return target.file_server


async def _keep_awake(target: ExecTarget, is_helper: bool) -> None:
    """Mark the workload as used every few seconds, and renew the request for a helper pod, for ever."""
    while True:
        await asyncio.sleep(min(target.idle_s / 3, 5 if is_helper else 10))
        await _touch(target)
        if is_helper:
            with suppress(Unavailable):
                await in_thread(threads, target.refresh_from_db)
                await in_thread(threads, target.request_file_server)


async def _touch(target: ExecTarget) -> None:
    """Mark the workload as used, ignoring an outage of the database."""
    with suppress(Unavailable):
        await in_thread(threads, target.touch)
