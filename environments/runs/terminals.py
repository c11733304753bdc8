"""Terminals. They are the guest's alone: no row, no slot, and they last as long as the pod."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from environments.guest.answers import Piece, Process
from environments.guest.client import Command, Guest
from environments.guest.link import UnknownProcess, plain
from environments.runs.connections import guest_connection
from environments.runs.models import ExecTarget
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, NotFound

T = TypeVar("T")
ID_PREFIX = "ter"
SCROLLBACK_BYTES = 256 * 2**10
SHELL = ["sh", "-c", 'exec "$(command -v bash || echo sh)" -i']
WAIT_S = 20


async def start(
    target: ExecTarget,
    *,
    size: tuple[int, int],
    command: list[str],
    env: dict[str, str],
    cwd: str,
    once: str,
) -> Process:
    env = {"TERM": "xterm-256color"} | target.run_variables | env
    terminal_id = f"{ID_PREFIX}-{once[:20]}" if once else new_id(ID_PREFIX)
    terminal = Command(terminal_id, command or SHELL, env, cwd, SCROLLBACK_BYTES, size=size)
    async with _visit(target, is_activity=True) as guest:
        ending = (await guest.start(await guest.hello(), terminal)).ending
        if ending and ending.cause == "start_error":
            await guest.discard(terminal.id)
            raise Invalid(f"It cannot be started. {plain(ending.message)}.")
        return await guest.describe(terminal.id)


async def list_all(target: ExecTarget) -> list[Process]:
    async with guest_connection(target, is_activity=False) as guest:
        return [process for process in reversed(await guest.processes()) if process.size]


async def use(target: ExecTarget, call: Callable[[Guest], Awaitable[T]], *, is_activity: bool = True) -> T:
    async with _visit(target, is_activity) as guest:
        return await call(guest)


async def kill(target: ExecTarget, terminal_id: str) -> Process:
    async with _visit(target, is_activity=True) as guest:
        last = await guest.describe(terminal_id)
        await guest.discard(terminal_id)
        return last


async def read(
    target: ExecTarget, terminal_id: str, offset: int, *, follow: bool
) -> AsyncGenerator[Piece, None]:
    """The first piece comes at once, even if it is empty. A screen that redraws itself is not activity."""
    async with _visit(target, is_activity=False) as guest:
        progress = await guest.read(terminal_id, [offset, 0])
        yield progress.stdout
        while follow and not progress.ending:
            offset = progress.stdout.offset + len(progress.stdout.data)
            progress = await guest.read(terminal_id, [offset, 0], WAIT_S, linger_s=0.002)
            yield progress.stdout
            if not (progress.stdout.data or progress.ending):
                await asyncio.sleep(0.1)  # A hostile guest need not wait as it was asked to.


@asynccontextmanager
async def _visit(target: ExecTarget, is_activity: bool) -> AsyncIterator[Guest]:
    try:
        async with guest_connection(target, is_activity=is_activity) as guest:
            yield guest
    except UnknownProcess:
        raise NotFound(f"This {target.kind} has no such terminal.") from None
