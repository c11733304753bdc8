from typing import Any

from django.db import transaction
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from environments.kinds.workspaces import lifecycle, serializers
from environments.kinds.workspaces.launches.api import LaunchLinks
from environments.kinds.workspaces.models import Environment, environments
from environments.runs.api.exec_targets import ExecTargetViewSet
from environments.runs.api.files import FILE_ACTIONS
from environments.snapshots.api import find_to_start_from
from environments.snapshots.serializers import SnapshotInput, SnapshotSerializer
from environments.workloads.serializers import PortInput
from kimo.core.api.routing import Router
from kimo.core.api.views import route, verb
from kimo.core.errors import Forbidden, Invalid
from kimo.core.networks import host_and_port
from projects import people
from projects.access import MinRole

OWNER_ACTIONS = ("partial_update", "destroy", "deploy", "rollback", "publish", "restore")


class Environments(ExecTargetViewSet):
    """Web apps with a workspace that lasts. They sleep when idle, and wake on a request."""

    queryset = environments()
    serializer_class = serializers.EnvironmentSerializer
    list_query = serializers.EnvironmentQuery
    hides_deleted = True
    repeatable = (*ExecTargetViewSet.repeatable, "ensure", "failure")
    log_in = staticmethod(lifecycle.log_in)
    user_actions = (
        *ExecTargetViewSet.exec_actions,
        *("list", "retrieve", "partial_update", "destroy", "trace", "logs", "resources", "updates"),
        *("wake", "suspend", "restart", "retry", "keep_alive"),
    )

    def get_object(self) -> Environment:
        """Return the environment. Raises Forbidden for an action of its owner's, if it is only shared."""
        environment = super().get_object()
        if self.action in OWNER_ACTIONS:
            people.require_control(self.scope, environment.organization_id, environment.ownership)
        return environment

    def wake_target(self) -> Environment:
        """Return the requested environment, after recording the call as activity and waking it."""
        environment = self.get_object()
        lifecycle.prepare_for_exec(environment, actor=self.scope.actor, for_files=self.action in FILE_ACTIONS)
        return environment

    def apply_filters(self, queryset: Any, query: dict[str, Any]) -> Any:
        if query.get(serializers.BY_OWNER, "").lower() == people.SELF:
            query[serializers.BY_OWNER] = self.scope.username
        rows = (
            super()
            .apply_filters(queryset, query)
            .prefetch_related("ownership__owner", "ownership__shared_with")
        )
        return rows.prefetch_related("template", "started_template", "last_update__template", "publication")

    @extend_schema(request=serializers.EnvironmentInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(serializers.EnvironmentInput)
        snapshot = find_to_start_from(self, body.pop("snapshot_id")) if "snapshot_id" in body else None
        project = self.scope.get_project(body.pop("project", snapshot and snapshot.project_id), own=True)
        shared_with = body.pop("shared_with", ())
        if snapshot and "owner" not in body:
            body["people"] = people.choose_for_copy(self.scope, project, snapshot.source_id, shared_with)
        else:
            body["people"] = people.choose_for_new(self.scope, project, body.pop("owner", None), shared_with)
        return self.respond(lifecycle.create(project, actor=self.scope.actor, snapshot=snapshot, **body), 201)

    @extend_schema(request=serializers.EnvironmentUpdate)
    def partial_update(self, request: Request, id: str) -> Response:
        """Change settings. `template`, `env` and `secret_env` apply from the next start, the rest at once."""
        environment, body = self.get_object(), self.parse_body(serializers.EnvironmentUpdate, partial=True)
        if body.keys() - {"shared_with"} and not self.scope.has_role(MinRole.PROJECT_MEMBER):
            raise Forbidden("The role `user` may change only `shared_with`.")
        with transaction.atomic():
            if body.keys() & {"owner", "shared_with"}:
                access = {name: body.pop(name) for name in ("owner", "shared_with", "public") if name in body}
                lifecycle.change_access(environment, self.scope, **access)
            lifecycle.update(environment, **body)
        return self.respond(environment)

    def destroy(self, request: Request, id: str) -> Response:
        """Remove the pod and the workspace, for good."""
        return self.run_action(lifecycle.delete)

    @verb()
    def wake(self, request: Request, id: str) -> Response:
        """Start a suspended environment."""
        return self.run_action(lifecycle.wake)

    @verb()
    def suspend(self, request: Request, id: str) -> Response:
        """Delete the pod and keep the workspace."""
        return self.run_action(lifecycle.suspend)

    @verb()
    def restart(self, request: Request, id: str) -> Response:
        """Replace the pod of an active environment."""
        return self.run_action(lifecycle.restart)

    @verb()
    def retry(self, request: Request, id: str) -> Response:
        """Start a failed environment."""
        return self.run_action(lifecycle.retry)

    @verb(serializers.DeployInput)
    def deploy(self, request: Request, id: str) -> Response:
        """Move the environment to a template version and start it. It rolls back if it never gets ready."""
        return self.run_action(lifecycle.deploy, serializers.DeployInput)

    @verb(serializers.ReplaceInput)
    def rollback(self, request: Request, id: str) -> Response:
        """Go back to the last earlier version with which the environment became ready."""
        return self.run_action(lifecycle.roll_back, serializers.ReplaceInput)

    @verb(serializers.PublishInput)
    def publish(self, request: Request, id: str) -> Response:
        """Copy the environment's files to another in its project, and restart and return that one."""
        source, body = self.get_object(), self.parse_body(serializers.PublishInput)
        return self.respond(lifecycle.publish(source, scope=self.scope, **body))

    @verb(SnapshotInput, {201: SnapshotSerializer})
    def snapshot(self, request: Request, id: str) -> Response:
        """Take a snapshot of the workspace. A running app is frozen only while the files are read."""
        environment, body = self.get_object(), self.parse_body(SnapshotInput)
        snapshot = lifecycle.take_snapshot(environment, actor=self.scope.actor, **body)
        return Response(SnapshotSerializer(snapshot).data, status=201)

    @verb(serializers.RestoreInput)
    def restore(self, request: Request, id: str) -> Response:
        """Replace the workspace with a snapshot, after saving the present files."""
        environment = self.get_object()
        snapshot = find_to_start_from(self, self.parse_body(serializers.RestoreInput)["snapshot_id"])
        if snapshot.organization_id != environment.organization_id:  # A staff key reaches both.
            raise Invalid.field("snapshot_id", "It belongs to another organization than the environment.")
        lifecycle.restore(environment, snapshot, actor=self.scope.actor)
        return self.respond(environment)

    @route("/updates", response=serializers.UpdateSerializer(many=True))
    def updates(self, request: Request, id: str) -> Response:
        """List the environment's deploys, rollbacks, publishes, restores and template moves, newest first."""
        updates = self.get_object().updates.select_related("template")
        return self.respond_with_page(updates, serializers.UpdateSerializer)

    @verb(serializers.KeepAliveInput)
    def keep_alive(self, request: Request, id: str) -> Response:
        """Report activity that the gateway did not see."""
        environment, body = self.get_object(), self.parse_body(serializers.KeepAliveInput)
        lifecycle.keep_alive(environment, body["kind"], actor=self.scope.actor)
        return self.respond(environment)

    @verb(PortInput, serializers.UpstreamSerializer, query=serializers.PortQuery, methods=("get", "post"))
    def ensure(self, request: Request, id: str) -> Response:
        """Wake the environment and return its upstream address, for a proxy. 503 means not ready yet."""
        return self._respond_with_upstream(recheck=False)

    @verb(PortInput, serializers.UpstreamSerializer, query=serializers.PortQuery, methods=("get", "post"))
    def failure(self, request: Request, id: str) -> Response:
        """Check the pod after a proxy's call to the upstream has failed, then respond as `ensure` does."""
        return self._respond_with_upstream(recheck=True)

    def _respond_with_upstream(self, *, recheck: bool) -> Response:
        """Wake the environment and respond with its port's address. `recheck` distrusts the cached route."""
        environment = self.get_object()
        port_name = (self.parse_query(serializers.PortQuery) | self.parse_body(PortInput)).get("port")
        activity = environment.find_port(port_name).activity
        lifecycle.ensure(environment, activity, actor=self.scope.actor, recheck=recheck)
        number = environment.pod_ports[environment.find_port(port_name).name]
        upstream = f"http://{host_and_port(environment.pod_ip, number)}"
        headers = {"Kimo-Upstream": upstream, "Cache-Control": "no-store"}
        return Response({"status": environment.state, "upstream": upstream}, headers=headers)


router = Router()
router.register("environments", Environments, "environment")
router.register("launch-links", LaunchLinks, "launch-link")
urlpatterns = router.urls
