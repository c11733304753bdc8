from functools import partial
from typing import Any

from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from environments.kinds.sandboxes import lifecycle, restarts, serializers
from environments.kinds.sandboxes.models import LIVE, Session, sessions
from environments.runs.api.exec_targets import ExecTargetViewSet
from environments.runs.api.files import FILE_ACTIONS
from environments.snapshots.api import find_to_start_from
from environments.snapshots.serializers import SnapshotInput, SnapshotSerializer
from kimo.core.api.routing import Router
from kimo.core.api.views import verb
from kimo.core.db.ids import ID
from kimo.core.errors import NotFound
from projects.auth import IsStaff
from projects.serializers import ReasonInput


@extend_schema_view(list=extend_schema(parameters=[serializers.SessionQuery]))
class Sessions(ExecTargetViewSet):
    """Sandboxes for running code. One lasts until it is deleted, idle or too old."""

    queryset = sessions()
    serializer_class = serializers.SessionSerializer
    log_in = staticmethod(lifecycle.log_in)

    def get_object(self) -> Session:
        """A name stands for the newest session of its line."""
        if ID.fullmatch(wanted := self.kwargs["id"]):
            return super().get_object()
        project = self.scope.project(self.query(serializers.ProjectQuery).get("project"))
        if session := restarts.named(project, wanted):
            return session
        raise NotFound(f"No session has this id, or this name in the project {project.name!r}.")

    def entered(self) -> Session:
        session, actor = self.get_object(), self.scope.actor
        if session.pk != self.kwargs["id"]:
            session = lifecycle.wake(session, actor=actor)
        if self.action in FILE_ACTIONS and session.may_use_file_server:
            session.project.admit()
        else:
            # A run keeps it from idling by being there.
            lifecycle.enter(session, actor=actor, touch=self.action != "run")
        return session

    def filter_queryset(self, queryset: Any) -> Any:
        if self.action != "list":
            return queryset
        query = self.filters(serializers.SessionQuery)
        if "live" in query:
            queryset = queryset.filter(LIVE if query.pop("live") else ~LIVE)
        return queryset.filter(**query).select_related(None).prefetch_related("template")

    @extend_schema(request=serializers.SessionInput)
    def create(self, request: Request) -> Response:
        body = self.body(serializers.SessionInput)
        old = self.get_queryset().filter(pk=body["restart_of"]).first() if "restart_of" in body else None
        if "snapshot_id" in body:
            body["snapshot"] = (given := body.pop("snapshot_id")) and find_to_start_from(self, given)
        origin = old or body.get("snapshot")
        project = self.scope.project(body.pop("project", origin and origin.project_id), own=True)
        return self.answer(lifecycle.create(project, actor=self.scope.actor, **body), 201)

    @extend_schema(parameters=[serializers.EndingQuery])
    def destroy(self, request: Request, id: str) -> Response:
        """End it, or remove what was kept of one that has ended. Its runs and their output stay."""
        return self.act(
            partial(lifecycle.delete, **self.query(serializers.EndingQuery)), serializers.EndingInput
        )

    @verb(SnapshotInput, {201: SnapshotSerializer})
    def snapshot(self, request: Request, id: str) -> Response:
        """Save its workspace, while it runs or after its final snapshot has failed."""
        snapshot = lifecycle.take_snapshot(
            self.get_object(), **self.body(SnapshotInput), actor=self.scope.actor
        )
        return Response(SnapshotSerializer(snapshot).data, status=201)

    @extend_schema(exclude=True)
    @action(["post"], detail=True, url_path="/snapshot")
    def snapshot_by_path(self, request: Request, id: str) -> Response:
        return self.snapshot(request, id)

    @verb()
    def pause(self, request: Request, id: str) -> Response:
        """Freeze it, for an hour at most. Memory and files stay, and unfinished runs are cancelled."""
        return self.act(lifecycle.pause)

    @verb()
    def resume(self, request: Request, id: str) -> Response:
        """Let a paused session go on."""
        return self.act(lifecycle.resume)

    @verb()
    def wake(self, request: Request, id: str) -> Response:
        """Answer with the live session of its name, after starting that if the name is asleep."""
        self.body()
        return self.answer(lifecycle.wake(self.get_object(), actor=self.scope.actor))

    @verb()
    def keep_alive(self, request: Request, id: str) -> Response:
        """Count as a use, so that its idle timeout starts again."""
        return self.act(lifecycle.keep_alive)

    @verb(ReasonInput, permission_classes=[IsStaff])
    def terminate(self, request: Request, id: str) -> Response:
        """End it with `operator_terminated`. Its owner sees the reason."""
        return self.act(lifecycle.terminate, ReasonInput)

    @verb(ReasonInput, permission_classes=[IsStaff])
    def kill(self, request: Request, id: str) -> Response:
        """End it with `policy_violation`. Its owner sees the reason."""
        return self.act(lifecycle.kill, ReasonInput)


router = Router()
router.register("sessions", Sessions, "session")
urlpatterns = router.urls
