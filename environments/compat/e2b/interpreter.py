"""The calls of E2B's code interpreter. `run_code` is a run of code, whose output is sent as lines of JSON."""

import asyncio
import codecs
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from django.http import HttpResponse, HttpResponseBase, JsonResponse
from msgspec import Struct
from rest_framework.request import Request

from environments.compat.e2b import connect, tokens
from environments.compat.e2b.connect import EnvdCall, Reply, Stream
from environments.compat.e2b.envd import SandboxCallViewSet
from environments.compat.e2b.errors import NotRunning
from environments.compat.e2b.inputs import EnvsField
from environments.guest.client import Guest
from environments.interpreter.decoding import CellResult, ResultReader
from environments.interpreter.program.frames import CHART_TYPE, TABLE_TYPE
from environments.runs import contexts, lifecycle, output
from environments.runs.api.serializers import MAX_TIMEOUT_MS, RunInput
from environments.runs.connections import guest_connection, threads
from environments.runs.contexts import CodeContext
from environments.runs.models import Run
from kimo.core.api.body_limits import MAX_BODY_BYTES
from kimo.core.api.deferred import DeferredResponse, stream_bytes
from kimo.core.api.errors import to_invalid
from kimo.core.db.connections import in_thread
from kimo.core.db.ids import new_id
from kimo.core.errors import KimoError, NotFound
from kimo.core.scheduling.notifications import notifier

KEEPALIVE_S = 10
FIELDS_BY_MIME_TYPE = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    CHART_TYPE: "chart",
}
CAPPED = "\nSome of the output was left out, because it exceeded Kimo's limits.\n"


class ExecuteRequest(Struct):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, Any] | None = None


class NewContextRequest(Struct):
    language: str | None = None
    cwd: str | None = None


class CellInput(RunInput):
    env = EnvsField(default=dict)


class InterpreterViewSet(SandboxCallViewSet):
    repeatable = ("execute",)

    def execute(self, request: Request) -> DeferredResponse:
        return self.defer(_execute, None)


class ContextCallViewSet(SandboxCallViewSet):
    """The calls about contexts, with which some SDKs send only the traffic token. None of them runs code."""

    authentication_classes = [tokens.TrafficTokenAuthentication, tokens.AccessTokenAuthentication]
    repeatable = ("create", "restart")

    def list(self, request: Request) -> DeferredResponse:
        return self.defer(_list_contexts, None)

    def create(self, request: Request) -> DeferredResponse:
        return self.defer(_create_context, None)

    def restart(self, request: Request, name: str) -> DeferredResponse:
        return self.defer(partial(_change_context, contexts.restart), name)

    def destroy(self, request: Request, name: str) -> DeferredResponse:
        return self.defer(partial(_change_context, contexts.remove), name)


async def _list_contexts(call: EnvdCall, _: None) -> HttpResponseBase:
    return JsonResponse([_dump_context(each) for each in await contexts.list_all(call.session)], safe=False)


async def _create_context(call: EnvdCall, _: None) -> HttpResponseBase:
    request = await call.read_message(NewContextRequest)
    cell = _validate(code="", context=new_id("code"), language=request.language, cwd=request.cwd)
    created = await contexts.create(call.session, cell["context"], cell["language"], cell["cwd"])
    return JsonResponse(_dump_context(created))


async def _change_context(
    change: Callable[[Guest, str], Awaitable[CodeContext]], call: EnvdCall, name: str
) -> HttpResponseBase:
    async with guest_connection(call.session) as guest:
        await change(guest, name)
    return HttpResponse(status=204)


async def _execute(call: EnvdCall, _: None) -> HttpResponseBase:
    """Queue the code, and stream its events. The SDK sends no timeout, but hangs up when that has passed."""
    request = await call.read_message(ExecuteRequest, MAX_BODY_BYTES)
    cell = _validate(
        code=request.code, context=request.context_id, language=request.language, env=request.env_vars
    )
    if request.context_id and cell["context"] not in [
        each.name for each in await contexts.list_all(call.session)
    ]:
        raise NotFound(f"There is no context {cell['context']}. It was removed, or has ended with its pod.")
    cell["timeout_ms"] = MAX_TIMEOUT_MS
    create = partial(lifecycle.create, call.session, actor=call.actor, is_awaited=True, **cell)
    lines = _encode_lines(call, await in_thread(threads, create))
    await anext(lines)  # From here on, the run is cancelled even if no line is ever read.
    return stream_bytes(lines, {"Content-Type": "application/x-ndjson"})


def _validate(**fields: Any) -> dict[str, Any]:
    """Return the fields of a run as Kimo's own API would accept them, or raise Invalid."""
    serializer = CellInput(data=fields)
    if not serializer.is_valid():
        raise to_invalid(serializer.errors)
    return dict(serializer.validated_data)


async def _encode_lines(call: EnvdCall, run: Run) -> AsyncIterator[bytes]:
    """Yield nothing, and then a line for each of the run's events. Cancel the run if the caller leaves."""
    try:
        yield b""
        async with aclosing(connect.relay_while_allowed(_follow(run), call)) as events:
            async for event in events:
                yield json.dumps(event).encode() + b"\n"
    finally:
        if run.is_transitional:
            await asyncio.shield(in_thread(threads, _cancel, run.pk, call.actor))


def _cancel(run_id: str, actor: str) -> None:
    with suppress(KimoError):
        lifecycle.cancel(Run.objects.get(pk=run_id), actor=actor, detail="Its caller stopped waiting")


async def _follow(run: Run) -> Stream:
    """Yield the run's output as it is stored, and then how it has ended."""
    offsets, results = {"stdout": 0, "stderr": 0, "results": 0}, ResultReader()
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
    keepalive_at = 0.0

    def read_events() -> list[Reply]:
        """Reload the run, and return the events for its output that is new."""
        run.refresh_from_db()
        events = []
        for name, offset in offsets.items():
            offsets[name] += len(data := b"".join(output.Stream(run, name).read_from(offset)))
            if name == "results":
                events += [_dump_result(each) for each in results.feed(data)]
            elif text := decoders[name].decode(data, final=not run.is_transitional):
                events.append(_dump_text(name, text))
        return events

    async for _ in notifier.changes(run.output_subject):
        for event in await in_thread(threads, read_events):
            yield event
        if not run.is_transitional:
            break
        if time.monotonic() >= keepalive_at:
            keepalive_at = time.monotonic() + KEEPALIVE_S
            yield {"type": "keepalive"}
    for event in _dump_ending(run):
        yield event


def _dump_ending(run: Run) -> Iterator[Reply]:
    """Yield the last events of a run. Raises NotRunning if its sandbox has ended, which cuts the stream."""
    if run.reason == "session_ended":
        raise NotRunning(run.detail)
    if run.output_capped:
        yield _dump_text("stderr", CAPPED)
    if run.execution_count is not None:
        yield {"type": "number_of_executions", "execution_count": run.execution_count}
    if run.state != Run.State.SUCCEEDED:
        fallback = {"name": "RunCancelled" if run.state == Run.State.CANCELLED else "RunFailed"}
        yield {"type": "error", **(run.exception or {**fallback, "value": run.detail, "traceback": ""})}
    yield {"type": "end_of_execution"}


def _dump_text(name: str, text: str) -> Reply:
    return {"type": name, "text": text, "timestamp": time.time_ns()}


def _dump_result(result: CellResult) -> Reply:
    """Return E2B's event for a result. The forms that it has no field for go into `extra`."""
    extra = dict(result.data)
    event = {field: extra.pop(name) for name, field in FIELDS_BY_MIME_TYPE.items() if name in extra}
    text = event.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        event["text"] = text[1:-1]  # Callers expect a string's text without its quotes.
    if (columns := _to_columns(extra.get(TABLE_TYPE))) is not None:
        event["data"] = columns
        del extra[TABLE_TYPE]
    return {"type": "result", **event, "is_main_result": result.is_main, "extra": extra or None}


def _to_columns(table: Any) -> dict[str, list[Any]] | None:
    """Return each column's values by its name, or None unless this is a valid table with all its rows."""
    with suppress(TypeError, KeyError, ValueError):
        if len(rows := table["rows"]) == table["total_rows"]:
            columns = zip(*rows, strict=True) if rows else [()] * len(table["columns"])
            return {str(name): list(values) for name, values in zip(table["columns"], columns, strict=True)}
    return None


def _dump_context(context: CodeContext) -> Reply:
    return {"id": context.name, "language": context.language, "cwd": context.cwd}
