"""The procedures of E2B's process service. A command or terminal is a job in the guest, not a run.

A job has no row and takes no slot, so it survives a pause.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Literal

from msgspec import Meta

from environments.compat.e2b.connect import EnvdCall, Message, Procedure, Reply, Stream
from environments.compat.e2b.errors import SandboxTimeout
from environments.guest.channel import Unreachable, sanitize
from environments.guest.client import Command, Guest
from environments.guest.program.wire import CHUNK_BYTES, LISTENER_TIMEOUT_S
from environments.guest.replies import Ending, Job, ProcessInfo, ProcessOutput
from environments.runs import terminals
from environments.runs.connections import guest_connection
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, InvalidTransition

MAX_INPUT_BYTES = 16 * 2**20 + 2**10  # 12 MiB, as Base64.
INPUT_WAIT_S = 50
CellCount = Annotated[int, Meta(ge=1, le=1000)]


class ProcessConfig(Message):
    cmd: Annotated[str, Meta(min_length=1)]
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str = ""


class PtySize(Message):
    cols: CellCount
    rows: CellCount


class PtyConfig(Message):
    size: PtySize


class StartRequest(Message):
    process: ProcessConfig
    pty: PtyConfig | None = None
    tag: str = ""
    stdin: bool = True


class ProcessSelector(Message):
    pid: int


class ProcessRequest(Message):
    process: ProcessSelector


class ResizeRequest(ProcessRequest):
    pty: PtyConfig


class SendSignalRequest(ProcessRequest):
    signal: Literal["SIGNAL_SIGKILL"]


class InputBytes(Message):
    stdin: bytes = b""
    pty: bytes = b""


class SendInputRequest(ProcessRequest):
    input: InputBytes


class InputEvent(Message):
    input: InputBytes


class StreamInputRequest(Message):
    start: ProcessRequest | None = None
    data: InputEvent | None = None


async def start(call: EnvdCall) -> Stream:
    """Start a command, on a terminal if one is asked for, and yield its events until it ends."""
    request = await call.read_message(StartRequest)
    config = request.process
    size = (request.pty.size.cols, request.pty.size.rows) if request.pty else None
    command = Command(
        new_id(terminals.ID_PREFIX if size else "job"),
        [config.cmd, *config.args],
        call.session.run_variables | config.envs,
        config.cwd or call.session.definition.workdir or "",
        terminals.SCROLLBACK_BYTES,
        call.timeout_s,
        size,
    )
    async with guest_connection(call.session, user=call.user) as guest:
        updates = guest.start_job(command, Job(config.envs, config.cwd, request.tag), has_input=request.stdin)
        async with aclosing(updates):
            async for event in _convert_updates(updates):
                yield {"event": event}


async def reconnect(call: EnvdCall) -> Stream:
    """Yield the events of a job that has been started, from now until it ends."""
    pid = (await call.read_message(ProcessRequest)).process.pid
    async with guest_connection(call.session) as guest, aclosing(guest.listen(pid)) as updates:
        async for event in _convert_updates(updates):
            yield {"event": event}


async def list_running(call: EnvdCall) -> Reply:
    async with guest_connection(call.session, is_activity=False) as guest:
        processes = await guest.processes()
    return {
        "processes": [_dump_process(each, each.job) for each in processes if each.job and not each.ending]
    }


async def send_input(call: EnvdCall) -> Reply:
    request = await call.read_message(SendInputRequest, MAX_INPUT_BYTES)
    async with guest_connection(call.session) as guest:
        await _write_input(guest, request.process.pid, request.input)
    return {}


async def stream_input(call: EnvdCall) -> Stream:
    """Write a stream of input to the process that its first message names, and then yield one reply."""
    pid = None
    async with guest_connection(call.session) as guest:
        async for part in call.read_messages(StreamInputRequest, MAX_INPUT_BYTES):
            if part.start:
                pid = part.start.process.pid
                await _write_input(guest, pid, InputBytes())
            elif pid is None:
                raise Invalid("The first message must name the process.")
            elif part.data:
                await _write_input(guest, pid, part.data.input)
    yield {}


async def close_input(call: EnvdCall) -> Reply:
    pid = (await call.read_message(ProcessRequest)).process.pid
    async with guest_connection(call.session) as guest:
        await guest.close_input(pid)
    return {}


async def kill(call: EnvdCall) -> Reply:
    pid = (await call.read_message(SendSignalRequest)).process.pid
    async with guest_connection(call.session) as guest:
        await guest.kill(pid)
    return {}


async def resize(call: EnvdCall) -> Reply:
    request = await call.read_message(ResizeRequest)
    async with guest_connection(call.session) as guest:
        await guest.resize(request.process.pid, (request.pty.size.cols, request.pty.size.rows))
    return {}


PROCEDURES: dict[str, Procedure] = {
    "process.Process/Start": start,
    "process.Process/Connect": reconnect,
    "process.Process/List": list_running,
    "process.Process/SendInput": send_input,
    "process.Process/StreamInput": stream_input,
    "process.Process/CloseStdin": close_input,
    "process.Process/SendSignal": kill,
    "process.Process/Update": resize,
}


async def _convert_updates(updates: AsyncGenerator[ProcessInfo | ProcessOutput, None]) -> Stream:
    """Yield E2B's start, data, keepalive and end events for a job. Raises Invalid if it could not start."""
    process = await anext(updates)
    assert isinstance(process, ProcessInfo)
    if process.ending and process.ending.cause == "start_error":
        raise Invalid(f"The command cannot be started. {sanitize(process.ending.message)}.")
    yield {"start": {"pid": process.pid}}
    async for progress in _detect_slow_reader(updates):
        outputs = {"pty" if process.size else "stdout": progress.stdout.data, "stderr": progress.stderr.data}
        for name, data in outputs.items():
            if data:
                yield {"data": {name: data}}
        if progress.ending:
            yield {"end": _dump_ending(progress.ending)}
        elif not any(outputs.values()):
            yield {"keepalive": {}}
            await asyncio.sleep(0.1)  # A hostile guest could answer without waiting.


async def _detect_slow_reader(
    updates: AsyncGenerator[ProcessInfo | ProcessOutput, None],
) -> AsyncIterator[ProcessOutput]:
    """Yield the job's progress. If the guest disconnects after the reader stalled, raise InvalidTransition.

    The guest disconnects a slow listener without saying why, which would pass for an outage.
    """
    has_stalled = False
    try:
        async for progress in updates:
            assert isinstance(progress, ProcessOutput)
            yielded_at = time.monotonic()
            yield progress
            has_stalled |= time.monotonic() - yielded_at >= LISTENER_TIMEOUT_S
    except Unreachable:
        if has_stalled:
            message = f"The output was not read for {LISTENER_TIMEOUT_S} s, so the command was detached."
            raise InvalidTransition(message) from None
        raise


def _dump_ending(ending: Ending) -> Reply:
    """Return E2B's end event for a job. Raises SandboxTimeout if the job was killed at its timeout."""
    if ending.cause == "timeout":
        raise SandboxTimeout("The command was killed at its timeout")
    is_oom = ending.cause == "oom"
    status = "killed for using too much memory" if is_oom else f"exit status {ending.exit_code}"
    error = {"error": status} if ending.exit_code else {}
    return {"exitCode": ending.exit_code, "exited": True, "status": status, **error}


async def _write_input(guest: Guest, pid: int, content: InputBytes) -> None:
    """Write the input to the job in pieces. Empty input still makes one call, which checks the pid."""
    data = content.stdin + content.pty
    for offset in range(0, len(data) or 1, CHUNK_BYTES):
        await guest.write(pid, data[offset : offset + CHUNK_BYTES], wait_s=INPUT_WAIT_S)


def _dump_process(process: ProcessInfo, job: Job) -> Reply:
    cmd, *args = process.argv or [""]
    config = {"cmd": cmd, "args": args, "envs": job.env, "cwd": job.cwd or None}
    return {"pid": process.pid, "tag": job.tag or None, "config": config}
