from collections.abc import AsyncIterator, Iterator

from django.http import HttpResponseBase
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from environments.snapshots import lifecycle
from environments.snapshots.models import Snapshot, with_charges
from environments.snapshots.serializers import SnapshotInput, SnapshotQuery, SnapshotSerializer
from kimo.core.api.deferred import BINARY_RESPONSE, stream_bytes
from kimo.core.api.views import StateMachineViewSet, route
from kimo.core.db.connections import in_thread
from kimo.core.errors import Invalid
from kimo.core.scheduling.fairness import FairExecutor
from projects.lifecycle import record_staff_entry
from projects.people import find_ownership, require_control
from projects.views import ResourceViewSet, ScopedViewSet

readers = FairExecutor(4, "download")


class Snapshots(ResourceViewSet, StateMachineViewSet):
    """Saved workspaces of sessions and environments. Any number of either can start from one."""

    queryset = with_charges(Snapshot.objects.prefetch_related("template"))
    serializer_class = SnapshotSerializer
    list_query = SnapshotQuery
    hides_deleted = True

    def get_object(self) -> Snapshot:
        """Return the snapshot. Raises Forbidden for a change, if its environment is only shared."""
        snapshot = super().get_object()
        if self.action in ("partial_update", "destroy"):
            require_control(self.scope, snapshot.organization_id, find_ownership(snapshot.source_id))
        return snapshot

    @extend_schema(request=SnapshotInput)
    def partial_update(self, request: Request, id: str) -> Response:
        """Rename the snapshot, or change its expiry."""
        lifecycle.change(snapshot := self.get_object(), **self.parse_body(SnapshotInput, partial=True))
        return self.respond(snapshot)

    def destroy(self, request: Request, id: str) -> Response:
        """Delete the snapshot. Its shared blocks stay, and are charged to another snapshot that uses them."""
        return self.run_action(lifecycle.delete)

    @route("/tar", response=BINARY_RESPONSE)
    def tar(self, request: Request, id: str) -> HttpResponseBase:
        """Download the snapshot's files as a tar archive."""
        return stream_tar(self.get_object())


def stream_tar(snapshot: Snapshot) -> HttpResponseBase:
    """Return a response that streams the snapshot's files. Raises InvalidTransition unless it is ready."""
    from environments.snapshots import downloads  # Few web processes need its libraries in memory.

    lifecycle.check_usable(snapshot)
    headers = {"Content-Disposition": f'attachment; filename="{snapshot.pk}.tar"'}
    return stream_bytes(_iterate_in_thread(downloads.as_tar(snapshot)), headers)


def find_to_start_from(view: ScopedViewSet, snapshot_id: str) -> Snapshot:
    """Return the snapshot, or raise Invalid. Even a staff key gets only those of its own organization."""
    visible = view.scope.restrict(Snapshot.objects.filter(organization=view.key.organization_id))
    if found := visible.filter(pk=snapshot_id).first():
        record_staff_entry(view.scope, found.source_id)
        return found
    raise Invalid.field("snapshot_id", "This key's organization or project has no such snapshot.")


async def _iterate_in_thread(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Yield a blocking iterator's pieces, reading each on a thread so that the event loop keeps running."""
    while (piece := await in_thread(readers, next, pieces, None)) is not None:
        yield piece
