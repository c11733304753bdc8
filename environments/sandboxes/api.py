from functools import partial
from typing import Any

from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from environments.runs.api.workplace import WorkplaceViewSet
from environments.sandboxes import lifecycle, saving, serializers
from environments.sandboxes.models import LIVE, sessions
from environments.snapshots.models import Snapshot
from environments.snapshots.serializers import SnapshotInput, SnapshotSerializer
from kimo.core.api.views import verb
from kimo.core.errors import Invalid
from projects.auth import IsStaff
from projects.serializers import ReasonInput


@extend_schema_view(list=extend_schema(parameters=[serializers.SessionQuery]))
class Sessions(WorkplaceViewSet):
    """Sandboxes for running code. One lasts until it is deleted, idle or too old."""

    queryset = sessions()
    serializer_class = serializers.SessionSerializer
    log_in = staticmethod(lifecycle.log_in)

    def enter(self, workplace: Any) -> None:
        # A run keeps it from idling by being there.
        lifecycle.enter(workplace, actor=self.scope.actor, touch=self.action != "run")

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
        snapshot = self._snapshot(body.pop("snapshot_id", old and old.snapshot_id))
        origin = old or snapshot
        project = self.scope.project(body.pop("project", origin and origin.project_id), own=True)
        return self.answer(lifecycle.create(project, actor=self.scope.actor, snapshot=snapshot, **body), 201)

    @extend_schema(parameters=[serializers.EndingQuery])
    def destroy(self, request: Request, id: str) -> Response:
        """End it. Its workspace goes, and its runs and their output stay."""
        return self.act(
            partial(lifecycle.delete, **self.query(serializers.EndingQuery)), serializers.EndingInput
        )

    @verb(SnapshotInput, {201: SnapshotSerializer})
    def snapshot(self, request: Request, id: str) -> Response:
        """Save its workspace. It is frozen only while the files are read."""
        snapshot = saving.take(self.get_object(), **self.body(SnapshotInput), actor=self.scope.actor)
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

    def read_again(self, subject: str) -> Any:
        if subject.startswith(Snapshot.id_prefix):
            return SnapshotSerializer(Snapshot.objects.get(pk=subject))
        return super().read_again(subject)

    def _snapshot(self, snapshot_id: str | None) -> Snapshot | None:
        """Blocks never cross organizations, not even for staff."""
        ours = self.scope.limit(Snapshot.objects.filter(organization=self.key.organization_id))
        if snapshot_id and not (found := ours.filter(pk=snapshot_id).first()):
            raise Invalid.field("snapshot_id", "This key's organization or project has no such snapshot.")
        return found if snapshot_id else None
