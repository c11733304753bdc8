"""Contexts, in which runs of code share their variables. They have no row, and end with the pod."""

from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from environments.guest.channel import Unreachable, sanitize
from environments.guest.client import Command, Guest
from environments.interpreter import calls
from environments.interpreter.program.contexts import MAX_CONTEXTS
from environments.runs.connections import guest_connection
from environments.runs.models import ExecTarget
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, InvalidTransition, KimoError, NotFound

CALL_TIMEOUT_S = 20
MAX_REPLY_BYTES = 2**18


class CodeContext(Struct):
    name: Annotated[str, Meta(pattern=rf"\A{calls.CONTEXT_NAME.pattern}\Z")]
    language: Annotated[str, Meta(pattern=rf"\A{calls.LANGUAGE_NAME.pattern}\Z")]
    cwd: str
    """The folder in which its kernel starts."""


class ContextsReply(Struct):
    contexts: Annotated[list[CodeContext], Meta(max_length=2 * MAX_CONTEXTS)] = []
    error: str = ""
    is_unknown: bool = False


async def list_all(target: ExecTarget) -> list[CodeContext]:
    """Return the default contexts, and then the others from oldest to newest."""
    async with guest_connection(target, is_activity=False) as guest:
        return await _call(guest, "list")


async def create(target: ExecTarget, name: str, language: str, cwd: str) -> CodeContext:
    """Create a context, whose kernel starts with its first run. Raises Invalid if there is no such folder."""
    async with guest_connection(target) as guest:
        return (await _call(guest, "create", context=name, language=language, cwd=cwd))[0]


async def restart(guest: Guest, name: str) -> CodeContext:
    """Kill the context's kernel, so that its next run gets a new one. Raises NotFound if there is none."""
    return (await _call(guest, "restart", context=name))[0]


async def remove(guest: Guest, name: str) -> CodeContext:
    """Kill the context's kernel, and forget the context. Raises NotFound if there is none."""
    return (await _call(guest, "remove", context=name))[0]


async def _call(guest: Guest, call: str, **arguments: str) -> list[CodeContext]:
    """Have the interpreter's program carry out a call, and return the one or more contexts of its reply."""
    try:
        reply = msgspec.json.decode(
            await _run_program(guest, calls.encode(call, **arguments)), type=ContextsReply
        )
    except (msgspec.DecodeError, ValueError, RecursionError):
        reply = ContextsReply()
    if reply.error:
        raise (NotFound if reply.is_unknown else Invalid)(sanitize(reply.error))
    if not reply.contexts:
        raise InvalidTransition("The interpreter's program in the pod gave no valid reply.")
    return reply.contexts


async def _run_program(guest: Guest, stdin: bytes) -> bytes:
    """Run the interpreter's program, with no row and no slot, and return its standard output."""
    command = Command(new_id("job"), calls.ARGV, {}, "", MAX_REPLY_BYTES, CALL_TIMEOUT_S)
    try:
        output = await guest.start(await guest.hello(), command, stdin, linger_s=CALL_TIMEOUT_S + 1)
    finally:
        with suppress(KimoError):
            await guest.discard(command.id)
    if not output.ending or output.ending.cause == "timeout":
        raise Unreachable("The interpreter's program in the pod did not answer in time.")
    if output.ending.cause == "start_error":
        raise InvalidTransition(f"{calls.NEEDS_PYTHON} ({sanitize(output.ending.message)}).")
    return output.stdout.data
