"""The routes for the contexts in which a workload runs code."""

from collections.abc import Awaitable, Callable

from django.http import HttpResponseBase, JsonResponse
from rest_framework import serializers
from rest_framework.request import Request

from environments.guest.client import Guest
from environments.runs import contexts
from environments.runs.api.commands import RunsViewSet
from environments.runs.connections import guest_connection
from environments.runs.contexts import CodeContext
from kimo.core.api.deferred import DeferredResponse
from kimo.core.api.views import route

CONTEXT_PATH = r"/contexts/(?P<context>[^/:]{1,64})"
CONTEXT_ACTIONS = ("list_contexts", "restart_context", "delete_context")


class CodeContextSerializer(serializers.Serializer):
    name = serializers.CharField()
    language = serializers.CharField()
    cwd = serializers.CharField(help_text="The folder in which its kernel starts.")


class CodeContextsViewSet(RunsViewSet):
    @route("/contexts", response=CodeContextSerializer(many=True))
    def list_contexts(self, request: Request, id: str) -> DeferredResponse:
        """List the contexts. A run of code creates the one that it names."""
        target = self.get_object()

        async def respond() -> HttpResponseBase:
            found = await contexts.list_all(target)
            return JsonResponse({"results": CodeContextSerializer(found, many=True).data, "next": None})

        return DeferredResponse(respond)

    @route(f"{CONTEXT_PATH}:restart", response=CodeContextSerializer, methods=["post"])
    def restart_context(self, request: Request, id: str, context: str) -> DeferredResponse:
        """Kill the context's kernel, with its variables. Its next run gets a new one."""
        self.parse_body()
        return self._change_context(contexts.restart, context)

    @route(CONTEXT_PATH, response=CodeContextSerializer, methods=["delete"])
    def delete_context(self, request: Request, id: str, context: str) -> DeferredResponse:
        """Kill the context's kernel, and remove the context."""
        return self._change_context(contexts.remove, context)

    def _change_context(
        self, change: Callable[[Guest, str], Awaitable[CodeContext]], name: str
    ) -> DeferredResponse:
        target = self.wake_target()

        async def respond() -> HttpResponseBase:
            async with guest_connection(target) as guest:
                return JsonResponse(CodeContextSerializer(await change(guest, name.lower())).data)

        return DeferredResponse(respond)
