"""The routes that a session and an environment both have: runs, files and terminals."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, ClassVar
from urllib.parse import unquote_to_bytes

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponseBase, JsonResponse
from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from environments.guest.answers import Found, Piece, Process
from environments.guest.client import Guest, Location
from environments.runs import files, lifecycle, serializers, terminals
from environments.runs.models import Run, without_output
from environments.runs.serializers import EntrySerializer, RunSerializer, TerminalSerializer
from kimo.core.api.deferred import BYTES, BYTES_ANSWER, Deferred, raw_bytes
from kimo.core.api.idempotency import fingerprint
from kimo.core.api.views import StateMachineViewSet
from projects.views import ScopedViewSet

FILE = r"/files/(?P<path>[\s\S]*)"
TERMINAL = rf"/terminals/(?P<terminal>{terminals.ID_PREFIX}-[a-z0-9]+)"


class RunsViewSet(ScopedViewSet, StateMachineViewSet):
    def enter(self, workplace: Any) -> None:
        """Refuse, or get it going."""
        raise NotImplementedError

    def entered(self) -> Any:
        self.enter(workplace := self.get_object())
        return workplace

    @extend_schema(request=serializers.RunInput, responses={201: RunSerializer})
    @action(["post"], detail=True, url_path="/runs")
    def run(self, request: Request, id: str) -> Response:
        """Queue a command. With `?wait`, the answer has its result."""
        body = self.body(serializers.RunInput)
        run = lifecycle.create(self.entered(), actor=self.scope.actor, is_awaited=bool(self.wait_s), **body)
        return Response(RunSerializer(run).data, status=201)

    @extend_schema(parameters=[serializers.RunQuery], responses=serializers.RunSummarySerializer(many=True))
    @run.mapping.get
    def list_runs(self, request: Request, id: str) -> Response:
        """Without their output."""
        runs = Run.objects.filter(workplace_id=self.get_object().pk).filter(
            **self.filters(serializers.RunQuery)
        )
        page = self.paginate_queryset(without_output(runs))
        return self.get_paginated_response(serializers.RunSummarySerializer(page, many=True).data)

    def read_again(self, subject: str) -> Any:
        if self.action == "run":
            return RunSerializer(Run.objects.get(pk=subject))
        return super().read_again(subject)


class FilesViewSet(RunsViewSet):
    @extend_schema(parameters=[serializers.DownloadQuery], responses=BYTES_ANSWER)
    @action(["get"], detail=True, url_path=FILE)
    def get_file(self, request: Request, id: str, path: str = "") -> Deferred:
        """A file's bytes, or a folder's entries as JSON. The header Kimo-Type says which."""
        query = self.query(serializers.DownloadQuery)
        at, workplace, url = self._location(query), self.entered(), request.build_absolute_uri()

        async def work() -> HttpResponseBase:
            parts = files.get(workplace, at, query["cursor"], query["limit"])
            found = await anext(parts)
            assert isinstance(found, Found)
            if found.entry.type == "file":
                return raw_bytes(_closing(parts), {"Content-Length": found.entry.size, "Kimo-Type": "file"})
            await anext(parts, None)
            more = replace_query_param(url, "cursor", found.last) if found.last else None
            page = {"results": EntrySerializer(found.entries, many=True).data, "next": more}
            return JsonResponse(page, headers={"Kimo-Type": "folder"})

        return Deferred(work)

    @extend_schema(exclude=True)
    @action(["get"], detail=True, url_path="/files")
    def list_files(self, request: Request, id: str) -> Deferred:
        return self.get_file(request, id)

    @extend_schema(parameters=[serializers.UploadQuery], request=BYTES, responses=EntrySerializer)
    @get_file.mapping.put
    def put_file(self, request: Request, id: str, path: str) -> Deferred:
        """Write the body to a file, making its folders. The old file stays until the new one is whole."""
        query = self.query(serializers.UploadQuery)
        at, workplace, size = self._location(query), self.entered(), request.headers.get("Content-Length")
        body = self._asgi["body"]
        return _entry(lambda: files.put(workplace, at, body, size=int(size or 0), mode=query["mode"]))

    @extend_schema(parameters=[serializers.FileQuery], responses=EntrySerializer)
    @get_file.mapping.delete
    def delete_file(self, request: Request, id: str, path: str) -> Deferred:
        """Remove a file, a link, or a folder with all that it holds."""
        at, workplace = self._location(self.query(serializers.FileQuery)), self.entered()
        return _entry(lambda: files.delete(workplace, at))

    @property
    def _asgi(self) -> Mapping[str, Any]:
        assert isinstance(self.request._request, ASGIRequest)
        return self.request._request.scope

    def _location(self, query: dict[str, Any]) -> Location:
        """From the address as it was sent, since a name need not be UTF-8."""
        path = unquote_to_bytes(self._asgi["raw_path"]).partition(b"/files/")[2]
        return files.locate(query["at"], path)


class WorkplaceViewSet(FilesViewSet):
    # No transaction reaches into a pod, so the guest keeps their Idempotency-Keys.
    repeatable: ClassVar[tuple[str, ...]] = (
        "open_terminal",
        "write_terminal",
        "resize_terminal",
        "signal_terminal",
    )

    @extend_schema(request=serializers.TerminalInput, responses={201: TerminalSerializer})
    @action(["post"], detail=True, url_path="/terminals")
    def open_terminal(self, request: Request, id: str) -> Deferred:
        """Start a command on a terminal. It goes on whether or not anyone is attached."""
        body, once = self.body(serializers.TerminalInput), fingerprint(request)
        workplace, size = self.entered(), (body.pop("cols"), body.pop("rows"))
        return _terminal(lambda: terminals.create(workplace, size=size, once=once, **body), 201)

    @extend_schema(responses=TerminalSerializer(many=True))
    @open_terminal.mapping.get
    def list_terminals(self, request: Request, id: str) -> Deferred:
        workplace = self.get_object()

        async def work() -> HttpResponseBase:
            found = await terminals.list_all(workplace)
            return JsonResponse({"results": TerminalSerializer(found, many=True).data, "next": None})

        return Deferred(work)

    @extend_schema(responses=TerminalSerializer)
    @action(["get"], detail=True, url_path=TERMINAL)
    def get_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        workplace = self.get_object()
        return _terminal(
            lambda: terminals.use(workplace, lambda guest: guest.describe(terminal), is_activity=False)
        )

    @extend_schema(responses=TerminalSerializer)
    @get_terminal.mapping.delete
    def delete_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        """Kill it, with all that it has started."""
        workplace = self.get_object()
        return _terminal(lambda: terminals.delete(workplace, terminal))

    @extend_schema(parameters=[serializers.OutputQuery], responses=BYTES_ANSWER)
    @action(["get"], detail=True, url_path=f"{TERMINAL}/output")
    def read_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        """Attach. The header Kimo-Offset says where the bytes begin: only the last 256 KiB are kept."""
        workplace, query = self.get_object(), self.query(serializers.OutputQuery)

        async def work() -> HttpResponseBase:
            pieces = terminals.read(workplace, terminal, **query)
            first = await anext(pieces)
            return raw_bytes(_screen(first, pieces), {"Kimo-Offset": first.offset})

        return Deferred(work)

    @extend_schema(request=serializers.KeysInput, responses=TerminalSerializer)
    @action(["post"], detail=True, url_path=f"{TERMINAL}:write")
    def write_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        """Type."""
        keys, once = self.body(serializers.KeysInput)["data"], fingerprint(request)
        return self._on_terminal(lambda guest: guest.write(terminal, keys, once))

    @extend_schema(request=serializers.SizeInput, responses=TerminalSerializer)
    @action(["post"], detail=True, url_path=f"{TERMINAL}:resize")
    def resize_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        size = self.body(serializers.SizeInput)
        return self._on_terminal(lambda guest: guest.resize(terminal, (size["cols"], size["rows"])))

    @extend_schema(request=serializers.SignalInput, responses=TerminalSerializer)
    @action(["post"], detail=True, url_path=f"{TERMINAL}:signal")
    def signal_terminal(self, request: Request, id: str, terminal: str) -> Deferred:
        """To its command's process group."""
        name, once = self.body(serializers.SignalInput)["signal"], fingerprint(request)
        return self._on_terminal(lambda guest: guest.signal(terminal, name, once))

    def _on_terminal(self, call: Callable[[Guest], Awaitable[Process]]) -> Deferred:
        workplace = self.get_object()
        return _terminal(lambda: terminals.use(workplace, call))


def _entry(work: Callable[[], Awaitable[Found]]) -> Deferred:
    async def answer() -> HttpResponseBase:
        return JsonResponse(EntrySerializer((await work()).entry).data)

    return Deferred(answer)


def _terminal(work: Callable[[], Awaitable[Process]], status: int = 200) -> Deferred:
    async def answer() -> HttpResponseBase:
        return JsonResponse(TerminalSerializer(await work()).data, status=status)

    return Deferred(answer)


async def _closing(parts: AsyncGenerator[Any, None]) -> AsyncIterator[bytes]:
    async with aclosing(parts):
        async for part in parts:
            yield part


async def _screen(first: Piece, rest: AsyncGenerator[Piece, None]) -> AsyncIterator[bytes]:
    async with aclosing(rest):
        yield first.data
        async for piece in rest:
            yield piece.data
