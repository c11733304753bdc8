from typing import Any

from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.request import Request
from rest_framework.response import Response

from environments.control.serializers import PortInput
from environments.runs.api.workplace import WorkplaceViewSet
from environments.workspaces import lifecycle, serializers
from environments.workspaces.models import LIVE, environments
from kimo.core.api.views import verb
from kimo.core.networks import host_and_port


@extend_schema_view(list=extend_schema(parameters=[serializers.EnvironmentQuery]))
class Environments(WorkplaceViewSet):
    """Web apps with a workspace that lasts. They sleep when idle, and wake on a request."""

    queryset = environments()
    serializer_class = serializers.EnvironmentSerializer
    repeatable = (*WorkplaceViewSet.repeatable, "ensure", "failure")
    log_in = staticmethod(lifecycle.log_in)

    def enter(self, workplace: Any) -> None:
        lifecycle.enter(workplace, actor=self.scope.actor)

    def filter_queryset(self, queryset: Any) -> Any:
        if self.action != "list":
            return queryset
        query = self.filters(serializers.EnvironmentQuery)
        columns = {"status": "state", "name": "name__iexact"}
        queryset = queryset.filter(**{columns.get(name, name): value for name, value in query.items()})
        return (queryset if "status" in query else queryset.filter(LIVE)).prefetch_related(
            "template", "started_template"
        )

    @extend_schema(request=serializers.EnvironmentInput)
    def create(self, request: Request) -> Response:
        body = self.body(serializers.EnvironmentInput)
        project = self.scope.project(body.pop("project", None), own=True)
        return self.answer(lifecycle.create(project, actor=self.scope.actor, **body), 201)

    @extend_schema(request=serializers.EnvironmentUpdate)
    def partial_update(self, request: Request, id: str) -> Response:
        """`template`, `env` and `secret_env` count from the next start, and the rest at once."""
        environment = self.get_object()
        lifecycle.update(environment, **self.body(serializers.EnvironmentUpdate, partial=True))
        return self.answer(environment)

    def destroy(self, request: Request, id: str) -> Response:
        """Remove the pod and the workspace, for good."""
        return self.act(lifecycle.delete)

    @verb()
    def wake(self, request: Request, id: str) -> Response:
        """Start a suspended environment."""
        return self.act(lifecycle.wake)

    @verb()
    def suspend(self, request: Request, id: str) -> Response:
        """Delete the pod and keep the workspace."""
        return self.act(lifecycle.suspend)

    @verb()
    def restart(self, request: Request, id: str) -> Response:
        """Replace the pod of an active environment."""
        return self.act(lifecycle.restart)

    @verb()
    def retry(self, request: Request, id: str) -> Response:
        """Start a failed environment."""
        return self.act(lifecycle.retry)

    @verb(serializers.PublishInput)
    def publish(self, request: Request, id: str) -> Response:
        """Copy the workspace to a sibling, and restart that. Answers with the sibling."""
        source = self.get_object()
        return self.answer(
            lifecycle.publish(source, self.body(serializers.PublishInput)["to"], actor=self.scope.actor)
        )

    @verb(serializers.KeepAliveInput)
    def keep_alive(self, request: Request, id: str) -> Response:
        """Report activity that the gateway did not see."""
        environment = self.get_object()
        lifecycle.keep_alive(
            environment, self.body(serializers.KeepAliveInput)["kind"], actor=self.scope.actor
        )
        return self.answer(environment)

    @extend_schema(parameters=[serializers.PortQuery])
    @verb(PortInput, serializers.UpstreamSerializer, methods=("get", "post"))
    def ensure(self, request: Request, id: str) -> Response:
        """For a proxy, before it forwards: wake the environment, and say where it is. 503 means not yet."""
        return self._route(doubt=False)

    @extend_schema(parameters=[serializers.PortQuery])
    @verb(PortInput, serializers.UpstreamSerializer, methods=("get", "post"))
    def failure(self, request: Request, id: str) -> Response:
        """For a proxy whose call to the upstream failed: check the pod, then answer as `ensure` does."""
        return self._route(doubt=True)

    def _route(self, *, doubt: bool) -> Response:
        environment, actor = self.get_object(), self.scope.actor
        name = (self.query(serializers.PortQuery) | self.body(PortInput)).get("port")
        activity = environment.find_port(name).activity

        def locate(doubt: bool = False) -> dict[str, str]:
            lifecycle.ensure(environment, activity, actor=actor, doubt=doubt)
            number = environment.pod_ports[environment.find_port(name).name]
            return {
                "status": environment.state,
                "upstream": f"http://{host_and_port(environment.pod_ip, number)}",
            }

        answer = locate(doubt)
        return Response(answer, headers={"Kimo-Upstream": answer["upstream"], "Cache-Control": "no-store"})
