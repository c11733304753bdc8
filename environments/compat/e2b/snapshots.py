"""Snapshots, which the SDK starts from and deletes as it does templates."""

from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpResponse, JsonResponse
from rest_framework.request import Request

from environments.catalog.models import Template
from environments.compat.e2b import inputs
from environments.compat.e2b.control import ControlViewSet
from environments.compat.e2b.errors import TimedOut, Unsupported
from environments.snapshots import lifecycle
from environments.snapshots.models import Snapshot
from kimo.core.errors import InvalidTransition, NotFound
from projects.access import Scope

State = Snapshot.State
# Not those that Kimo has taken or keeps by itself, of which a program for E2B knows nothing.
OF_SESSIONS = Snapshot.objects.filter(source_id__startswith="ses-", kept_for=Snapshot.KeptFor.OWNER)


class Snapshots(ControlViewSet):
    queryset = OF_SESSIONS

    def list(self, request: Request) -> JsonResponse:
        query, rows = self.query(inputs.SnapshotQuery), self.get_queryset().filter(state=State.READY)
        if "sandboxID" in query:
            rows = rows.filter(source_id=query["sandboxID"])
        return self.page(_named(rows, query["name"]) if "name" in query else rows, query, describe)

    def destroy(self, request: Request, id: str) -> HttpResponse:
        if snapshot := _find(self.scope, id):
            lifecycle.delete(snapshot, actor=self.scope.actor)
            return HttpResponse(status=204)
        if _is_template(self.scope, id):
            raise Unsupported("deleting a template", "Deprecate it at /api/v1/templates.")
        raise NotFound("There is no such snapshot.")


def find_for_start(scope: Scope, reference: str) -> Snapshot | None:
    """A template's name means the template, whatever a snapshot is called."""
    return None if _is_template(scope, reference) else _find(scope, reference)


def taken(snapshot: Snapshot) -> JsonResponse:
    if snapshot.is_transitional:
        raise TimedOut(
            f"The snapshot {snapshot.pk} is still {snapshot.state}. It will be listed once it is ready."
        )
    if snapshot.state != State.READY:
        raise InvalidTransition(f"The snapshot failed. {snapshot.reason}.")
    return JsonResponse(describe(snapshot), status=201)


def describe(snapshot: Snapshot) -> dict[str, Any]:
    return {"snapshotID": snapshot.pk, "names": [snapshot.name] if snapshot.name else []}


def _find(scope: Scope, reference: str) -> Snapshot | None:
    """Of several with one name, the newest."""
    ready = scope.limit(OF_SESSIONS.filter(state=State.READY))
    return _named(ready, reference).order_by("created_at").last()


def _named(snapshots: QuerySet[Snapshot], reference: str) -> QuerySet[Snapshot]:
    return snapshots.filter(Q(pk=reference) | Q(name__iexact=reference))


def _is_template(scope: Scope, name: str) -> bool:
    return scope.limit(Template.objects.filter(name=name.lower()), project=None).exists()
