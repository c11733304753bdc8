"""Commands and terminals. They are the guest's jobs: no row and no slot, so they live through a pause."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Literal

from msgspec import Meta

from environments.compat.e2b.connect import Call, Message, Procedure, Reply, Stream
from environments.compat.e2b.errors import TimedOut
from environments.guest.answers import Ending, Job, Process, Progress
from environments.guest.client import Command, Guest
from environments.guest.link import Unreachable, plain
from environments.guest.program.wire import LISTENER_SILENCE_S, PIECE_BYTES
from environments.runs import terminals
from environments.runs.connections import guest_connection
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, InvalidTransition

MAX_INPUT_BYTES = 16 * 2**20 + 2**10  # 12 MiB, as Base64.
INPUT_WAIT_S = 50
Length = Annotated[int, Meta(ge=1, le=1000)]


class Config(Message):
    cmd: Annotated[str, Meta(min_length=1)]
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str = ""


class Size(Message):
    cols: Length
    rows: Length


class Terminal(Message):
    size: Size


class Start(Message):
    process: Config
    pty: Terminal | None = None
    tag: str = ""
    stdin: bool = True


class Selector(Message):
    pid: int


class Chosen(Message):
    process: Selector


class Resize(Chosen):
    pty: Terminal


class Signal(Chosen):
    signal: Literal["SIGNAL_SIGKILL"]


class Keys(Message):
    stdin: bytes = b""
    pty: bytes = b""


class Input(Chosen):
    input: Keys


class Data(Message):
    input: Keys


class InputPart(Message):
    start: Chosen | None = None
    data: Data | None = None


async def start(call: Call) -> Stream:
    asked = await call.message(Start)
    config, size = asked.process, (asked.pty.size.cols, asked.pty.size.rows) if asked.pty else None
    command = Command(
        new_id(terminals.ID_PREFIX if size else "job"),
        [config.cmd, *config.args],
        call.session.run_variables | config.envs,
        config.cwd,
        terminals.SCROLLBACK_BYTES,
        call.timeout_s,
        size,
    )
    async with guest_connection(call.session) as guest:
        news = guest.start_job(command, Job(config.envs, config.cwd, asked.tag), has_input=asked.stdin)
        async with aclosing(news):
            async for event in _events(news):
                yield {"event": event}


async def reconnect(call: Call) -> Stream:
    pid = (await call.message(Chosen)).process.pid
    async with guest_connection(call.session) as guest, aclosing(guest.listen(pid)) as news:
        async for event in _events(news):
            yield {"event": event}


async def list_all(call: Call) -> Reply:
    async with guest_connection(call.session, is_activity=False) as guest:
        return {
            "processes": [
                _describe(each, each.job) for each in await guest.processes() if each.job and not each.ending
            ]
        }


async def send_input(call: Call) -> Reply:
    asked = await call.message(Input, MAX_INPUT_BYTES)
    async with guest_connection(call.session) as guest:
        await _type(guest, asked.process.pid, asked.input)
    return {}


async def stream_input(call: Call) -> Stream:
    pid = None
    async with guest_connection(call.session) as guest:
        async for part in call.messages(InputPart, MAX_INPUT_BYTES):
            if part.start:
                await _type(guest, pid := part.start.process.pid, Keys())
            elif pid is None:
                raise Invalid("The first message must name the process.")
            elif part.data:
                await _type(guest, pid, part.data.input)
    yield {}


async def close_input(call: Call) -> Reply:
    pid = (await call.message(Chosen)).process.pid
    async with guest_connection(call.session) as guest:
        await guest.close_input(pid)
    return {}


async def kill(call: Call) -> Reply:
    pid = (await call.message(Signal)).process.pid
    async with guest_connection(call.session) as guest:
        await guest.kill(pid)
    return {}


async def resize(call: Call) -> Reply:
    asked = await call.message(Resize)
    async with guest_connection(call.session) as guest:
        await guest.resize(asked.process.pid, (asked.pty.size.cols, asked.pty.size.rows))
    return {}


PROCEDURES: dict[str, Procedure] = {
    "process.Process/Start": start,
    "process.Process/Connect": reconnect,
    "process.Process/List": list_all,
    "process.Process/SendInput": send_input,
    "process.Process/StreamInput": stream_input,
    "process.Process/CloseStdin": close_input,
    "process.Process/SendSignal": kill,
    "process.Process/Update": resize,
}


async def _events(news: AsyncGenerator[Process | Progress, None]) -> Stream:
    process = await anext(news)
    assert isinstance(process, Process)
    if process.ending and process.ending.cause == "start_error":
        raise Invalid(f"It cannot be started. {plain(process.ending.message)}.")
    yield {"start": {"pid": process.pid}}
    async for progress in _unless_dropped(news):
        outputs = {"pty" if process.size else "stdout": progress.stdout.data, "stderr": progress.stderr.data}
        for name, data in outputs.items():
            if data:
                yield {"data": {name: data}}
        if progress.ending:
            yield {"end": _end(progress.ending)}
        elif not any(outputs.values()):
            yield {"keepalive": {}}
            await asyncio.sleep(0.1)  # A hostile guest need not wait as it should.


async def _unless_dropped(news: AsyncGenerator[Process | Progress, None]) -> AsyncIterator[Progress]:
    """A guest that drops a listener cannot tell it why."""
    has_stalled = False
    try:
        async for progress in news:
            assert isinstance(progress, Progress)
            began = time.monotonic()
            yield progress
            has_stalled |= time.monotonic() - began >= LISTENER_SILENCE_S
    except Unreachable:
        if has_stalled:
            raise InvalidTransition(
                f"Its output went unread for {LISTENER_SILENCE_S} s, so the command went on alone."
            ) from None
        raise


def _end(ending: Ending) -> Reply:
    if ending.cause == "timeout":
        raise TimedOut("The command was killed at its timeout")
    status = (
        "killed for using too much memory" if ending.cause == "oom" else f"exit status {ending.exit_code}"
    )
    error = {"error": status} if ending.exit_code else {}
    return {"exitCode": ending.exit_code, "exited": True, "status": status, **error}


async def _type(guest: Guest, pid: int, keys: Keys) -> None:
    data = keys.stdin + keys.pty
    for at in range(0, len(data) or 1, PIECE_BYTES):
        await guest.write(pid, data[at : at + PIECE_BYTES], wait_s=INPUT_WAIT_S)


def _describe(process: Process, job: Job) -> Reply:
    config = {
        "cmd": "".join(process.argv[:1]),
        "args": process.argv[1:],
        "envs": job.env,
        "cwd": job.cwd or None,
    }
    return {"pid": process.pid, "tag": job.tag or None, "config": config}
