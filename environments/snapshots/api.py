from typing import Any

from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from environments.snapshots import lifecycle
from environments.snapshots.models import Snapshot, with_charges
from environments.snapshots.serializers import SnapshotInput, SnapshotQuery, SnapshotSerializer
from kimo.core.api.views import StateMachineViewSet
from projects.views import ScopedViewSet


@extend_schema_view(list=extend_schema(parameters=[SnapshotQuery]))
class Snapshots(ListModelMixin, RetrieveModelMixin, ScopedViewSet, StateMachineViewSet):
    """Saved workspaces. One is made at a session, and any number of sessions can start from it."""

    queryset = with_charges(Snapshot.objects.prefetch_related("template"))
    serializer_class = SnapshotSerializer

    def filter_queryset(self, queryset: Any) -> Any:
        if self.action != "list":
            return queryset
        query = self.filters(SnapshotQuery)
        return (
            queryset.filter(**query)
            if "state" in query
            else queryset.filter(**query).exclude(state="deleted")
        )

    @extend_schema(request=SnapshotInput)
    def partial_update(self, request: Request, id: str) -> Response:
        """Rename it, or move its expiry."""
        lifecycle.change(snapshot := self.get_object(), **self.body(SnapshotInput, partial=True))
        return self.answer(snapshot)

    def destroy(self, request: Request, id: str) -> Response:
        """Remove the blocks that no other snapshot uses. The charge for the rest moves to one that does."""
        return self.act(lifecycle.delete)
