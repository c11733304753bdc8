"""Terminals, which only the guest knows of. They have no row, take no run slot and end with the pod."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager

from environments.guest.channel import UnknownProcess, sanitize
from environments.guest.client import Command, Guest
from environments.guest.replies import OutputChunk, ProcessInfo
from environments.runs.connections import guest_connection
from environments.runs.models import ExecTarget
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, NotFound

ID_PREFIX = "ter"
SCROLLBACK_BYTES = 256 * 2**10
SHELL = ["sh", "-c", 'exec "$(command -v bash || echo sh)" -i']
WAIT_S = 20


async def start(
    target: ExecTarget, size: tuple[int, int], key: str, *, command: list[str], env: dict[str, str], cwd: str
) -> ProcessInfo:
    """Start a terminal, at most once for an idempotency `key`. Raises Invalid if its command cannot start."""
    env = {"TERM": "xterm-256color"} | target.run_variables | env
    terminal_id = f"{ID_PREFIX}-{key[:20]}" if key else new_id(ID_PREFIX)
    terminal = Command(terminal_id, command or SHELL, env, cwd, SCROLLBACK_BYTES, size=size)
    async with connect(target, is_activity=True, starts_guest=True) as guest:
        ending = (await guest.start(await guest.hello(), terminal)).ending
        if ending and ending.cause == "start_error":
            await guest.discard(terminal.id)
            raise Invalid(f"The command cannot be started. {sanitize(ending.message)}.")
        return await guest.describe(terminal.id)


async def list_all(target: ExecTarget) -> list[ProcessInfo]:
    """Return the workload's terminals, newest first. No guest is started just to find that it has none."""
    if _has_no_guest(target):
        return []
    async with guest_connection(target, is_activity=False) as guest:
        return [process for process in reversed(await guest.processes()) if process.size]


async def kill(guest: Guest, terminal_id: str) -> ProcessInfo:
    """Kill the terminal, and return its description from just before."""
    terminal = await guest.describe(terminal_id)
    await guest.discard(terminal_id)
    return terminal


async def read(
    target: ExecTarget, terminal_id: str, offset: int, *, follow: bool
) -> AsyncGenerator[OutputChunk, None]:
    """Yield a terminal's output from `offset`: one chunk at once, and with `follow`, more until it ends.

    Reading is not activity, or a screen that redraws itself would keep the workload awake.
    """
    async with connect(target, is_activity=False) as guest:
        output = await guest.read(terminal_id, [offset, 0])
        yield output.stdout
        while follow and not output.ending:
            offset = output.stdout.offset + len(output.stdout.data)
            output = await guest.read(terminal_id, [offset, 0], WAIT_S, linger_s=0.002)
            yield output.stdout
            if not (output.stdout.data or output.ending):
                await asyncio.sleep(0.1)  # A hostile guest may answer at once, and so cause a busy loop.


@asynccontextmanager
async def connect(
    target: ExecTarget, *, is_activity: bool, starts_guest: bool = False
) -> AsyncIterator[Guest]:
    """Yield the workload's guest. Raises NotFound if a call in the block names an unknown terminal.

    Without `starts_guest`, it raises NotFound at once if the workload has no guest, and so no terminals.
    """
    no_such_terminal = NotFound(f"This {target.kind} has no such terminal.")
    if _has_no_guest(target) and not starts_guest:
        raise no_such_terminal
    try:
        async with guest_connection(target, is_activity=is_activity) as guest:
            yield guest
    except UnknownProcess:
        raise no_such_terminal from None


def _has_no_guest(target: ExecTarget) -> bool:
    """Return whether the workload runs, and no guest has been started in it."""
    return target.is_up and not target.guest_contact
