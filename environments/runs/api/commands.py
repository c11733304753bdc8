"""The routes that start and list the runs of one workload."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from environments.runs import lifecycle
from environments.runs.api.serializers import RunInput, RunQuery, RunSerializer, RunSummarySerializer
from environments.runs.models import Run, without_output
from kimo.core.api.views import StateMachineViewSet, route
from projects.views import ScopedViewSet


class RunsViewSet(ScopedViewSet, StateMachineViewSet):
    def wake_target(self) -> Any:
        """Return the workload that the request names, after waking it. Raises if it cannot be used."""
        raise NotImplementedError

    @route("/runs", RunInput, {201: RunSerializer}, methods=["post"])
    def run(self, request: Request, id: str) -> Response:
        """Queue a command, or code. With `?wait`, the response has its result."""
        body = self.parse_body(RunInput)
        run = lifecycle.create(
            self.wake_target(), actor=self.scope.actor, is_awaited=bool(self.wait_s), **body
        )
        return Response(RunSerializer(run).data, status=201)

    @extend_schema(parameters=[RunQuery], responses=RunSummarySerializer(many=True))
    @run.mapping.get
    def list_runs(self, request: Request, id: str) -> Response:
        """List the runs, without their output."""
        runs = Run.objects.filter(target_id=self.get_object().pk).filter(**self.get_filters(RunQuery))
        return self.respond_with_page(without_output(runs), RunSummarySerializer)

    def reload_serializer(self, subject: str) -> Any:
        """Return a serializer for the object with that id, freshly read: a run, if the request made one."""
        if self.action == "run":
            return RunSerializer(Run.objects.get(pk=subject))
        return super().reload_serializer(subject)
