"""E2B's calls for snapshots. The SDK starts from a snapshot, and deletes one, as if it were a template."""

from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpResponse, JsonResponse
from rest_framework.request import Request

from environments.catalog.models import Template
from environments.compat.e2b import inputs
from environments.compat.e2b.control import ControlViewSet
from environments.compat.e2b.errors import SandboxTimeout
from environments.compat.e2b.templates import lifecycle as templates
from environments.kinds.sandboxes.models import Session
from environments.snapshots import lifecycle
from environments.snapshots.models import Snapshot
from kimo.core.errors import InvalidTransition, NotFound
from projects.access import Scope
from projects.people import find_ownership, require_control

State = Snapshot.State
# This leaves out the snapshots that Kimo takes or keeps by itself, which an E2B program knows nothing of.
SANDBOX_SNAPSHOTS = Snapshot.objects.filter(source_id__startswith="ses-", kept_for=Snapshot.KeptFor.OWNER)


class SandboxSnapshotViewSet(ControlViewSet):
    queryset = SANDBOX_SNAPSHOTS

    def list(self, request: Request) -> JsonResponse:
        query = self.parse_query(inputs.SandboxSnapshotQuery)
        rows = self.get_queryset().filter(state=State.READY)
        if "sandboxID" in query:
            woken = Session.objects.filter(line_id=query["sandboxID"]).values("pk")
            rows = rows.filter(Q(source_id=query["sandboxID"]) | Q(source_id__in=woken))
        if "name" in query:
            rows = _filter_by_id_or_name(rows, query["name"])
        return self.paginate(rows, query, dump_snapshot)

    def destroy(self, request: Request, id: str) -> HttpResponse:
        if snapshot := _find_ready(self.scope, id):
            require_control(self.scope, snapshot.organization_id, find_ownership(snapshot.source_id))
            lifecycle.delete(snapshot, actor=self.scope.actor)
            return HttpResponse(status=204)
        if templates.delete_template(self.scope, self.key.organization_id, id):
            return HttpResponse(status=204)
        raise NotFound("There is no such snapshot or template.")


def find_for_start(scope: Scope, reference: str) -> Snapshot | None:
    """Return the snapshot that a `templateID` names, or None. A template of the same name comes first."""
    return None if _is_template(scope, reference) else _find_ready(scope, reference)


def render_created(snapshot: Snapshot) -> JsonResponse:
    """Return 201 for a ready snapshot, or raise as `check_finished` does."""
    check_finished(snapshot)
    return JsonResponse(dump_snapshot(snapshot), status=201)


def check_finished(snapshot: Snapshot) -> None:
    """Raise SandboxTimeout if the snapshot is unfinished, and InvalidTransition if it has failed."""
    if snapshot.is_transitional:
        raise SandboxTimeout(
            f"The snapshot {snapshot.pk} is still {snapshot.state}. It is listed once ready."
        )
    if snapshot.state != State.READY:
        raise InvalidTransition(f"The snapshot failed. {snapshot.reason}.")


def dump_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    return {"snapshotID": snapshot.pk, "names": [snapshot.name] if snapshot.name else []}


def _find_ready(scope: Scope, reference: str) -> Snapshot | None:
    """Return the newest ready snapshot in the scope that has this id or name, or None."""
    ready = scope.restrict(SANDBOX_SNAPSHOTS.filter(state=State.READY))
    return _filter_by_id_or_name(ready, reference).order_by("created_at").last()


def _filter_by_id_or_name(snapshots: QuerySet[Snapshot], reference: str) -> QuerySet[Snapshot]:
    return snapshots.filter(Q(pk=reference) | Q(name__iexact=reference))


def _is_template(scope: Scope, name: str) -> bool:
    return scope.restrict(Template.objects.filter(name=name.lower())).exists()
