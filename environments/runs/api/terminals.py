"""The routes for terminals."""

import base64
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, ClassVar

from django.http import HttpResponseBase, JsonResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request

from environments.catalog.fields import CommandField
from environments.guest.answers import Piece, Process
from environments.guest.client import Guest
from environments.guest.link import plain
from environments.runs import terminals
from environments.runs.api.commands import RunsViewSet
from environments.runs.api.serializers import OutputQuery, ProcessInput
from kimo.core.api.deferred import BYTES_ANSWER, Deferred, raw_bytes
from kimo.core.api.fields import ChoiceField, Input, VerbatimField
from kimo.core.api.idempotency import fingerprint

TERMINAL = r"/terminals/(?P<terminal>[^/:]+)"
SIGNALS = ("SIGINT", "SIGTERM", "SIGKILL", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGSTOP", "SIGCONT")


class SizeInput(Input):
    cols = serializers.IntegerField(min_value=1, max_value=1000)
    rows = serializers.IntegerField(min_value=1, max_value=1000)


class TerminalInput(ProcessInput):
    cols = serializers.IntegerField(min_value=1, max_value=1000, default=80)
    rows = serializers.IntegerField(min_value=1, max_value=1000, default=24)
    command = CommandField(default=list, help_text="bash, or else sh, unless given.")


class KeysInput(Input):
    text = VerbatimField(max_length=2**16, default="")
    base64 = serializers.CharField(max_length=2**17, default="", help_text="For bytes that are not text.")

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"data": data["text"].encode() + base64.b64decode(data["base64"], validate=True)}
        except ValueError:
            raise serializers.ValidationError({"base64": "It is not valid Base64."}) from None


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
    exit_code = serializers.IntegerField(
        source="ending.exit_code", allow_null=True, help_text="Once it has ended."
    )

    def get_command(self, terminal: Process) -> list[str]:
        return [plain(word) for word in terminal.argv]

    def get_cols(self, terminal: Process) -> int:
        return terminal.size[0] if terminal.size else 0

    def get_rows(self, terminal: Process) -> int:
        return terminal.size[1] if terminal.size else 0


class TerminalsViewSet(RunsViewSet):
    # No transaction reaches into a pod, so the guest keeps their Idempotency-Keys.
    repeatable: ClassVar[tuple[str, ...]] = (
        "open_terminal",
        "write_terminal",
        "resize_terminal",
        "signal_terminal",
    )

    @extend_schema(request=TerminalInput, responses={201: TerminalSerializer})
    @action(["post"], detail=True, url_path="/terminals")
    def open_terminal(self, request: Request, id: str) -> Deferred:
        """Start a command on a terminal. It goes on whether or not anyone is attached."""
        body, once = self.body(TerminalInput), fingerprint(request)
        target, size = self.entered(), (body.pop("cols"), body.pop("rows"))
        return _terminal(lambda: terminals.start(target, size=size, once=once, **body), 201)

    @extend_schema(responses=TerminalSerializer(many=True))
    @open_terminal.mapping.get
    def list_terminals(self, request: Request, id: str) -> Deferred:
        target = self.get_object()

        async def work() -> HttpResponseBase:
            found = await terminals.list_all(target)
            return JsonResponse({"results": TerminalSerializer(found, many=True).data, "next": None})

        return Deferred(work)

    @extend_schema(responses=TerminalSerializer)
    @action(["get"], detail=True, url_path=TERMINAL)
    def get_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        target = self.get_object()
        return _terminal(
            lambda: terminals.use(target, lambda guest: guest.describe(terminal), is_activity=False)
        )

    @extend_schema(responses=TerminalSerializer)
    @get_terminal.mapping.delete
    def delete_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        """Kill it, with all that it has started."""
        target = self.get_object()
        return _terminal(lambda: terminals.kill(target, terminal))

    @extend_schema(parameters=[OutputQuery], responses=BYTES_ANSWER)
    @action(["get"], detail=True, url_path=f"{TERMINAL}/output")
    def read_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        """Attach. The header Kimo-Offset says where the bytes begin: only the last 256 KiB are kept."""
        target, query = self.get_object(), self.query(OutputQuery)

        async def work() -> HttpResponseBase:
            pieces = terminals.read(target, terminal, **query)
            first = await anext(pieces)
            return raw_bytes(_screen(first, pieces), {"Kimo-Offset": first.offset})

        return Deferred(work)

    @extend_schema(request=KeysInput, responses=TerminalSerializer)
    @action(["post"], detail=True, url_path=f"{TERMINAL}:write")
    def write_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        """Type."""
        keys, once = self.body(KeysInput)["data"], fingerprint(request)
        return self._on_terminal(lambda guest: guest.write(terminal, keys, once))

    @extend_schema(request=SizeInput, responses=TerminalSerializer)
    @action(["post"], detail=True, url_path=f"{TERMINAL}:resize")
    def resize_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        size = self.body(SizeInput)
        return self._on_terminal(lambda guest: guest.resize(terminal, (size["cols"], size["rows"])))

    @extend_schema(request=SignalInput, responses=TerminalSerializer)
    @action(["post"], detail=True, url_path=f"{TERMINAL}:signal")
    def signal_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        """To the job in its foreground."""
        name, once = self.body(SignalInput)["signal"], fingerprint(request)
        return self._on_terminal(lambda guest: guest.signal(terminal, name, once))

    def _on_terminal(self, call: Callable[[Guest], Awaitable[Process]]) -> Deferred:
        target = self.get_object()
        return _terminal(lambda: terminals.use(target, call))


def _terminal(work: Callable[[], Awaitable[Process]], status: int = 200) -> Deferred:
    async def answer() -> HttpResponseBase:
        return JsonResponse(TerminalSerializer(await work()).data, status=status)

    return Deferred(answer)


async def _screen(first: Piece, rest: AsyncGenerator[Piece, None]) -> AsyncIterator[bytes]:
    async with aclosing(rest):
        yield first.data
        async for piece in rest:
            yield piece.data
