from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from django.http import HttpResponseBase
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.decorators import action
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from environments.snapshots import lifecycle
from environments.snapshots.models import Snapshot, with_charges
from environments.snapshots.serializers import SnapshotInput, SnapshotQuery, SnapshotSerializer
from kimo.core.api.deferred import BYTES_ANSWER, raw_bytes
from kimo.core.api.views import StateMachineViewSet
from kimo.core.db.connections import in_thread
from kimo.core.errors import Invalid
from projects.views import ScopedViewSet

readers = ThreadPoolExecutor(4, "download")


@extend_schema_view(list=extend_schema(parameters=[SnapshotQuery]))
class Snapshots(ListModelMixin, RetrieveModelMixin, ScopedViewSet, StateMachineViewSet):
    """Saved workspaces of sessions and environments. Any number of either can start from one."""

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

    @extend_schema(responses=BYTES_ANSWER)
    @action(["get"], detail=True, url_path="/tar")
    def tar(self, request: Request, id: str) -> HttpResponseBase:
        """Its files, as a tar archive."""
        from environments.snapshots import downloads  # Late, since few web processes need its libraries.

        lifecycle.check_usable(snapshot := self.get_object())
        headers = {"Content-Disposition": f'attachment; filename="{snapshot.pk}.tar"'}
        return raw_bytes(_streamed(downloads.as_tar(snapshot)), headers)


def find_to_start_from(view: ScopedViewSet, snapshot_id: str) -> Snapshot:
    """Return a snapshot that the view's key may use. Blocks never cross organizations, even for staff."""
    ours = view.scope.limit(Snapshot.objects.filter(organization=view.key.organization_id))
    if found := ours.filter(pk=snapshot_id).first():
        return found
    raise Invalid.field("snapshot_id", "This key's organization or project has no such snapshot.")


async def _streamed(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (piece := await in_thread(readers, next, pieces, None)) is not None:
        yield piece
