"""The routes for the terminals of a workload."""

import base64
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, ClassVar

from django.http import HttpResponseBase, JsonResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request

from environments.catalog.fields import CommandField
from environments.guest.channel import sanitize
from environments.guest.client import Guest
from environments.guest.replies import OutputChunk, ProcessInfo
from environments.runs import terminals
from environments.runs.api.commands import RunsViewSet
from environments.runs.api.serializers import OutputQuery, ProcessInput
from environments.runs.models import ExecTarget
from kimo.core.api.deferred import BINARY_RESPONSE, DeferredResponse, stream_bytes
from kimo.core.api.fields import ChoiceField, Input, VerbatimField
from kimo.core.api.idempotency import fingerprint
from kimo.core.api.views import route

TERMINAL_PATH = r"/terminals/(?P<terminal>[^/:]+)"
SIGNALS = ("SIGINT", "SIGTERM", "SIGKILL", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGSTOP", "SIGCONT")


class SizeInput(Input):
    cols = serializers.IntegerField(min_value=1, max_value=1000)
    rows = serializers.IntegerField(min_value=1, max_value=1000)


class TerminalInput(ProcessInput):
    cols = serializers.IntegerField(min_value=1, max_value=1000, default=80)
    rows = serializers.IntegerField(min_value=1, max_value=1000, default=24)
    command = CommandField(default=list, help_text="Defaults to bash, or sh if there is no bash.")


class KeysInput(Input):
    text = VerbatimField(max_length=2**16, default="")
    base64 = serializers.CharField(max_length=2**17, default="", help_text="For bytes that are not text.")

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"data": data["text"].encode() + base64.b64decode(data["base64"], validate=True)}
        except ValueError:
            raise serializers.ValidationError({"base64": "This is not valid Base64."}) from None


class SignalInput(Input):
    signal = serializers.CharField(max_length=10, help_text=f"One of {', '.join(SIGNALS)}.")

    def validate_signal(self, name: str) -> str:
        return ChoiceField(SIGNALS).to_internal_value("SIG" + name.upper().removeprefix("SIG"))


class TerminalSerializer(serializers.Serializer):
    id = serializers.CharField()
    pid = serializers.IntegerField(allow_null=True)
    command = serializers.SerializerMethodField()
    cols = serializers.SerializerMethodField()
    rows = serializers.SerializerMethodField()
    output_bytes = serializers.IntegerField()
    exit_code = serializers.IntegerField(source="ending.exit_code", allow_null=True, help_text="Once ended.")

    def get_command(self, terminal: ProcessInfo) -> list[str]:
        return [sanitize(word) for word in terminal.argv]

    def get_cols(self, terminal: ProcessInfo) -> int:
        return terminal.size[0] if terminal.size else 0

    def get_rows(self, terminal: ProcessInfo) -> int:
        return terminal.size[1] if terminal.size else 0


class TerminalsViewSet(RunsViewSet):
    # No transaction covers a pod, so the guest, not the database, records these actions' Idempotency-Keys.
    repeatable: ClassVar[tuple[str, ...]] = (
        "open_terminal",
        "write_terminal",
        "resize_terminal",
        "signal_terminal",
    )

    @route("/terminals", TerminalInput, {201: TerminalSerializer}, methods=["post"])
    def open_terminal(self, request: Request, id: str) -> DeferredResponse:
        """Start a command on a new terminal. It keeps running whether or not anyone is attached."""
        body, idempotency_key = self.parse_body(TerminalInput), fingerprint(request)
        return respond_with_new(self.wake_target(), body, idempotency_key)

    @extend_schema(responses=TerminalSerializer(many=True))
    @open_terminal.mapping.get
    def list_terminals(self, request: Request, id: str) -> DeferredResponse:
        return respond_with_list(self.get_object())

    @route(TERMINAL_PATH, response=TerminalSerializer)
    def get_terminal(self, request: Request, id: str, terminal: str) -> DeferredResponse:
        return call_guest(self.get_object(), lambda guest: guest.describe(terminal), is_activity=False)

    @extend_schema(responses=TerminalSerializer)
    @get_terminal.mapping.delete
    def delete_terminal(self, request: Request, id: str, terminal: str) -> DeferredResponse:
        """Kill the terminal, and every process that it has started."""
        return call_guest(self.get_object(), lambda guest: terminals.kill(guest, terminal))

    @route(f"{TERMINAL_PATH}/output", response=BINARY_RESPONSE, query=OutputQuery)
    def read_terminal(self, request: Request, id: str, terminal: str) -> DeferredResponse:
        """Read a terminal's output. The last 256 KiB are kept, and Kimo-Offset says where they begin."""
        return respond_with_output(self.get_object(), terminal, self.parse_query(OutputQuery))

    @route(f"{TERMINAL_PATH}:write", KeysInput, TerminalSerializer, methods=["post"])
    def write_terminal(self, request: Request, id: str, terminal: str) -> DeferredResponse:
        """Type text or bytes into the terminal."""
        keys, idempotency_key = self.parse_body(KeysInput)["data"], fingerprint(request)
        return call_guest(self.get_object(), lambda guest: guest.write(terminal, keys, idempotency_key))

    @route(f"{TERMINAL_PATH}:resize", SizeInput, TerminalSerializer, methods=["post"])
    def resize_terminal(self, request: Request, id: str, terminal: str) -> DeferredResponse:
        size = self.parse_body(SizeInput)
        return call_guest(
            self.get_object(), lambda guest: guest.resize(terminal, (size["cols"], size["rows"]))
        )

    @route(f"{TERMINAL_PATH}:signal", SignalInput, TerminalSerializer, methods=["post"])
    def signal_terminal(self, request: Request, id: str, terminal: str) -> DeferredResponse:
        """Send a signal to the terminal's foreground job."""
        name, idempotency_key = self.parse_body(SignalInput)["signal"], fingerprint(request)
        return call_guest(self.get_object(), lambda guest: guest.signal(terminal, name, idempotency_key))


def respond_with_new(target: ExecTarget, body: dict[str, Any], idempotency_key: str) -> DeferredResponse:
    """Return a response that starts a terminal as TerminalInput describes it, and sends it as JSON."""
    size = body.pop("cols"), body.pop("rows")

    async def respond() -> HttpResponseBase:
        terminal = await terminals.start(target, size, idempotency_key, **body)
        return JsonResponse(TerminalSerializer(terminal).data, status=201)

    return DeferredResponse(respond)


def respond_with_list(target: ExecTarget) -> DeferredResponse:
    """Return a response that sends the workload's terminals as JSON."""

    async def respond() -> HttpResponseBase:
        found = await terminals.list_all(target)
        return JsonResponse({"results": TerminalSerializer(found, many=True).data, "next": None})

    return DeferredResponse(respond)


def respond_with_output(target: ExecTarget, terminal: str, query: dict[str, Any]) -> DeferredResponse:
    """Return a response that streams the part of a terminal's output that OutputQuery describes."""

    async def respond() -> HttpResponseBase:
        chunks = terminals.read(target, terminal, **query)
        first = await anext(chunks)
        return stream_bytes(_chain_data(first, chunks), {"Kimo-Offset": first.offset})

    return DeferredResponse(respond)


def call_guest(
    target: ExecTarget, call: Callable[[Guest], Awaitable[ProcessInfo]], is_activity: bool = True
) -> DeferredResponse:
    """Return a response that makes the call to the workload's guest, and sends the terminal as JSON."""

    async def respond() -> HttpResponseBase:
        async with terminals.connect(target, is_activity=is_activity) as guest:
            return JsonResponse(TerminalSerializer(await call(guest)).data)

    return DeferredResponse(respond)


async def _chain_data(first: OutputChunk, rest: AsyncGenerator[OutputChunk, None]) -> AsyncIterator[bytes]:
    """Yield the bytes of `first` and then of each chunk in `rest`, which is closed at the end."""
    async with aclosing(rest):
        yield first.data
        async for chunk in rest:
            yield chunk.data
