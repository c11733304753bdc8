from django.http import HttpResponseBase
from rest_framework.request import Request
from rest_framework.response import Response

from environments.workloads import logs, resource_usage
from environments.workloads.serializers import LogsQuery, LogsSerializer, ResourceHistorySerializer
from kimo.core.api.deferred import BINARY_RESPONSE, DeferredResponse, stream_bytes
from kimo.core.api.views import StateMachineViewSet, route
from projects.views import ResourceViewSet


class WorkloadViewSet(ResourceViewSet, StateMachineViewSet):
    """The routes that every kind of workload has."""

    @route("/logs", response={(200, "application/json"): LogsSerializer, **BINARY_RESPONSE}, query=LogsQuery)
    def logs(self, request: Request, id: str) -> HttpResponseBase:
        """Read or follow the pod's log. With no pod, return the lines saved from the last crash."""
        workload, query = self.get_object(), self.parse_query(LogsQuery)
        if not query.pop("follow"):
            return Response({"logs": logs.read(workload, query["lines"], query.get("service", ""))})
        logs.read(workload, 1, query.get("service", ""))  # Raises any error before the status is sent.

        async def stream() -> HttpResponseBase:
            return stream_bytes(logs.follow(workload, **query))

        return DeferredResponse(stream)  # This frees the request's thread while the log is streamed.

    @route("/resources", response=ResourceHistorySerializer)
    def resources(self, request: Request, id: str) -> Response:
        """Show the CPU, memory and disk that the workload has used in the last hour, and its limits."""
        return Response(ResourceHistorySerializer(resource_usage.read_history(self.get_object())).data)
