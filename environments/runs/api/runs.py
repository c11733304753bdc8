"""The routes under /runs."""

from collections.abc import AsyncIterator
from typing import Any, cast

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponseBase, JsonResponse
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from environments.runs import lifecycle, stdin
from environments.runs.api import serializers
from environments.runs.models import Run, without_output
from environments.runs.output import Stream
from kimo.core.api import idempotency
from kimo.core.api.deferred import BINARY_REQUEST, BINARY_RESPONSE, DeferredResponse, stream_bytes
from kimo.core.api.views import StateMachineViewSet, route
from kimo.core.db.connections import in_thread
from kimo.core.scheduling.fairness import FairExecutor
from kimo.core.scheduling.notifications import notifier
from projects.auth import IsOwner
from projects.views import ResourceViewSet, ScopedViewSet

readers = FairExecutor(2, "output")


class Runs(ResourceViewSet, StateMachineViewSet):
    """Runs are commands in a workload, with their results. A list leaves out the output."""

    queryset = Run.objects.all()
    list_query = serializers.RunQuery
    user_actions = ("list", "retrieve", "destroy", "trace", "put_stdin", "stdout", "stderr")

    def get_serializer_class(self) -> Any:
        return serializers.RunSummarySerializer if self.action == "list" else serializers.RunSerializer

    def apply_filters(self, queryset: Any, query: dict[str, Any]) -> Any:
        return without_output(super().apply_filters(queryset, query))

    def destroy(self, request: Request, id: str) -> Response:
        """Cancel the run, and kill every process that it has started."""
        return self.run_action(lifecycle.cancel)

    @route(
        "/stdin",
        BINARY_REQUEST,
        serializers.StdinResultSerializer,
        query=serializers.StdinQuery,
        methods=["put"],
    )
    def put_stdin(self, request: Request, id: str) -> DeferredResponse:
        """Stream the body to a run that was made with `keep_stdin_open`, as fast as its command reads."""
        run, actor = self.get_object(), self.scope.actor
        close = self.parse_query(serializers.StdinQuery)["close"]
        body, key = cast(ASGIRequest, request).scope["body"], request.headers.get(idempotency.HEADER, "")

        async def respond() -> HttpResponseBase:
            return JsonResponse({"bytes": await stdin.write(run, body, close=close, key=key, actor=actor)})

        return DeferredResponse(respond)

    @route("/stdout", response=BINARY_RESPONSE, query=serializers.OutputQuery)
    def stdout(self, request: Request, id: str) -> HttpResponseBase:
        """Download the run's standard output, as raw bytes."""
        return self._send_output("stdout")

    @route("/stderr", response=BINARY_RESPONSE, query=serializers.OutputQuery)
    def stderr(self, request: Request, id: str) -> HttpResponseBase:
        """Download the run's standard error, as raw bytes."""
        return self._send_output("stderr")

    def _send_output(self, name: str) -> HttpResponseBase:
        """Stream stdout or stderr from `?offset`: what is stored, or with `?follow`, until the run ends."""
        stream, query = Stream(self.get_object(), name), self.parse_query(serializers.OutputQuery)
        if query["follow"]:
            return stream_bytes(_follow_output(stream, query["offset"]))
        return respond_with_stored(stream, query["offset"])


class RunPruning(ScopedViewSet):
    permission_classes = [IsOwner]
    repeatable = ("prune",)

    @extend_schema(request=serializers.PruneInput, responses=serializers.PrunedSerializer)
    def prune(self, request: Request) -> Response:
        """Delete up to 500 of a project's finished runs with their output, which frees storage."""
        body = self.parse_body(serializers.PruneInput)
        deleted, more = lifecycle.prune(self.scope.get_project(body.get("project")), body["before"])
        return Response({"deleted": deleted, "more": more})


def respond_with_stored(stream: Stream, offset: int = 0) -> HttpResponseBase:
    """Return a response that streams what has been stored of a run's output, from `offset`."""
    return stream_bytes(_read_stored(stream, offset), {"Content-Length": max(stream.size - offset, 0)})


async def _read_stored(stream: Stream, offset: int) -> AsyncIterator[bytes]:
    """Yield the stream's bytes from `offset` to its size as last loaded."""
    while data := await in_thread(readers, stream.read, offset):
        offset += len(data)
        yield data


async def _follow_output(stream: Stream, offset: int) -> AsyncIterator[bytes]:
    """Yield the stream's bytes from `offset` as they are stored, until the run has ended."""
    async for _ in notifier.changes(stream.run.output_subject):
        await in_thread(readers, stream.refresh)
        async for data in _read_stored(stream, offset):
            offset += len(data)
            yield data
        if not stream.run.is_transitional:
            return
