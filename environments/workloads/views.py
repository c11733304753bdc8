from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from environments.workloads import logs
from environments.workloads.serializers import LogsQuery, LogsSerializer
from kimo.core.api.views import StateMachineViewSet
from projects.views import ScopedViewSet


class WorkloadViewSet(ListModelMixin, RetrieveModelMixin, ScopedViewSet, StateMachineViewSet):
    """The routes that every kind of workload has."""

    @extend_schema(parameters=[LogsQuery], responses=LogsSerializer)
    @action(["get"], detail=True, url_path="/logs")
    def logs(self, request: Request, id: str) -> Response:
        """The end of its pod's output, or what was kept of the last pod that crashed."""
        return Response({"logs": logs.read(self.get_object(), **self.query(LogsQuery))})
