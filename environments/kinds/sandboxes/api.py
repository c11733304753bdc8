import json
from functools import partial
from typing import Any

from django.db.models import Q
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from environments.kinds.sandboxes import lifecycle, restarts, serializers
from environments.kinds.sandboxes.egress import lifecycle as egress_lifecycle
from environments.kinds.sandboxes.egress.serializers import EgressInput, EgressRefusalSerializer
from environments.kinds.sandboxes.models import LIVE, Session, sessions
from environments.runs.api.exec_targets import ExecTargetViewSet
from environments.runs.api.files import FILE_ACTIONS
from environments.snapshots.api import find_to_start_from
from environments.snapshots.serializers import SnapshotInput, SnapshotSerializer
from environments.workloads.serializers import ProjectQuery
from kimo.core.api.pagination import OldestFirstPagination
from kimo.core.api.routing import Router
from kimo.core.api.views import route, verb
from kimo.core.db.ids import ID
from kimo.core.errors import NotFound
from projects.auth import IsStaff
from projects.serializers import ReasonInput


class Sessions(ExecTargetViewSet):
    """Sandboxes for running code. One lasts until it is deleted, idle or too old."""

    queryset = sessions()
    serializer_class = serializers.SessionSerializer
    list_query = serializers.SessionQuery
    log_in = staticmethod(lifecycle.log_in)
    repeatable = (*ExecTargetViewSet.repeatable, "set_egress")

    def get_object(self) -> Session:
        """Return the session with the id in the path, or the newest one with that name. Raises NotFound."""
        if ID.fullmatch(id_or_name := self.kwargs["id"]):
            return super().get_object()
        project = self.scope.get_project(self.parse_query(ProjectQuery).get("project"))
        if session := restarts.find_by_name(project, id_or_name):
            return self.record_access(session)
        raise NotFound(f"No session has this id, or this name in the project {project.name!r}.")

    def wake_target(self) -> Session:
        """Return the session for a run, a file or a terminal, after waking it if the path has its name."""
        session, actor = self.get_object(), self.scope.actor
        if session.pk != self.kwargs["id"]:
            session = lifecycle.wake(session, actor=actor)
        if self.action in FILE_ACTIONS and session.may_use_file_server:
            session.project.raise_if_halted()
        else:
            # An unfinished run keeps the session from idling by itself.
            lifecycle.prepare_for_use(session, actor=actor, touch=self.action != "run")
        return session

    def apply_filters(self, queryset: Any, query: dict[str, Any]) -> Any:
        if volume_id := query.pop("volume_id", None):
            queryset = queryset.filter(
                Q(volume=volume_id) | Q(volume_mounts__icontains=json.dumps(volume_id))
            )
        if "live" in query:
            queryset = queryset.filter(LIVE if query.pop("live") else ~LIVE)
        return super().apply_filters(queryset, query).select_related(None).prefetch_related("template")

    @extend_schema(request=serializers.SessionInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(serializers.SessionInput)
        old = self.get_queryset().filter(pk=body["restart_of"]).first() if "restart_of" in body else None
        if "snapshot_id" in body:
            snapshot_id = body.pop("snapshot_id")
            body["snapshot"] = find_to_start_from(self, snapshot_id) if snapshot_id else None
        origin = old or body.get("snapshot")
        project = self.scope.get_project(body.pop("project", origin and origin.project_id), own=True)
        return self.respond(lifecycle.create(project, actor=self.scope.actor, **body), 201)

    @extend_schema(parameters=[serializers.EndingQuery])
    def destroy(self, request: Request, id: str) -> Response:
        """End the session, or if it has ended, remove its kept files. Its runs and their output stay."""
        delete = partial(lifecycle.delete, **self.parse_query(serializers.EndingQuery))
        return self.run_action(delete, serializers.EndingInput)

    @verb(SnapshotInput, {201: SnapshotSerializer})
    def snapshot(self, request: Request, id: str) -> Response:
        """Save the session's workspace, while it runs or after its final snapshot has failed."""
        session = self.get_object()
        snapshot = lifecycle.take_snapshot(session, **self.parse_body(SnapshotInput), actor=self.scope.actor)
        return Response(SnapshotSerializer(snapshot).data, status=201)

    @extend_schema(exclude=True)
    @route("/snapshot", methods=["post"])
    def snapshot_by_path(self, request: Request, id: str) -> Response:
        return self.snapshot(request, id)

    @verb()
    def pause(self, request: Request, id: str) -> Response:
        """Freeze the session for an hour at most. Memory and files stay. Unfinished runs are cancelled."""
        return self.run_action(lifecycle.pause)

    @verb()
    def resume(self, request: Request, id: str) -> Response:
        """Let a paused session continue."""
        return self.run_action(lifecycle.resume)

    @verb(EgressInput)
    def set_egress(self, request: Request, id: str) -> Response:
        """Replace what a running or paused session may reach, within its template's `egress`."""
        return self.run_action(egress_lifecycle.set_egress, EgressInput)

    @route("/refusals", response=EgressRefusalSerializer(many=True), pagination_class=OldestFirstPagination)
    def refusals(self, request: Request, id: str) -> Response:
        """The latest 100 host names and ports that the egress filter has refused it, oldest first."""
        return self.respond_with_page(self.get_object().egress_refusals.all(), EgressRefusalSerializer)

    @verb()
    def wake(self, request: Request, id: str) -> Response:
        """Return the live session of this name, after starting one if the name is asleep."""
        self.parse_body()
        return self.respond(lifecycle.wake(self.get_object(), actor=self.scope.actor))

    @verb()
    def keep_alive(self, request: Request, id: str) -> Response:
        """Restart the session's idle timeout."""
        return self.run_action(lifecycle.keep_alive)

    @verb(ReasonInput, permission_classes=[IsStaff])
    def terminate(self, request: Request, id: str) -> Response:
        """End the session with `operator_terminated`. Its owner sees the reason."""
        return self.run_action(lifecycle.terminate, ReasonInput)

    @verb(ReasonInput, permission_classes=[IsStaff])
    def kill(self, request: Request, id: str) -> Response:
        """End the session with `policy_violation`, and remove its files. Its owner sees the reason."""
        return self.run_action(lifecycle.kill, ReasonInput)


router = Router()
router.register("sessions", Sessions, "session")
urlpatterns = router.urls
