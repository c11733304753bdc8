"""E2B's calls that create, list, pause, resume and kill sandboxes, carried out on sessions."""

import json
import math
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from django.utils import timezone
from rest_framework.request import Request
from rest_framework.response import Response

from billing.tiers import Tier, get_tier
from environments.catalog import lifecycle as catalog
from environments.compat.e2b import inputs, snapshots, tokens
from environments.compat.e2b.control import ControlViewSet
from environments.kinds.sandboxes import deadlines, lifecycle
from environments.kinds.sandboxes.models import MAX_LIFETIME_S, MAX_PAUSE, Session, sessions
from environments.workloads import addresses
from kimo.core.errors import Invalid, InvalidTransition, NotFound, NotReady

# The SDK disables each feature that this version of envd, E2B's own guest, lacks.
ENVD_VERSION = "0.6.4"
KILL_WAIT_S = 10
PAUSE_RETENTION_S = MAX_PAUSE.total_seconds()
State = Session.State
STATES_BY_E2B_NAME = {"running": Session.queue_states, "paused": (State.PAUSED,)}


class SandboxViewSet(ControlViewSet):
    queryset = sessions()
    # Only `create` honours an Idempotency-Key. The SDK sends none with these.
    repeatable = ("connect", "set_timeout", "pause", "snapshot")

    def get_object(self) -> Session:
        """Return the session, with its deadlines applied. Raises NotFound if it has ended, as E2B does."""
        session = super().get_object()
        deadlines.end_if_overdue(session, self.scope.actor)
        if not session.accepts_runs:
            raise NotFound(f"The sandbox is {session.state} ({session.reason}).")
        return session

    def list(self, request: Request) -> JsonResponse:
        query = self.parse_query(inputs.SandboxQuery)
        states = [state for name in query["state"].split(",") for state in STATES_BY_E2B_NAME[name]]
        rows = self.get_queryset().filter(state__in=states).exclude(expires_at__lte=timezone.now())
        if "metadata" in query:
            rows = rows.filter(metadata__contains=query["metadata"])
        if "startedAfter" in query:
            rows = rows.filter(created_at__gte=query["startedAfter"])
        if name := query.get("template"):
            rows = rows.filter(Q(template__name=name.lower()) | Q(snapshot_id=name))
        return self.paginate(rows, query, dump_sandbox)

    def retrieve(self, request: Request, id: str) -> JsonResponse:
        return JsonResponse(dump_sandbox(self.get_object()))

    def create(self, request: Request) -> Response:
        """Create a session from a template or a snapshot. `finalize_response` makes E2B's response of it."""
        body, project = self.parse_body(inputs.SandboxInput), self.scope.get_project(None)
        reference = body["templateID"]
        snapshot = snapshots.find_for_start(self.scope, reference)
        template = snapshot.template if snapshot else catalog.resolve(project.organization_id, reference)
        inputs.check_fits_template(template, body)
        session = lifecycle.create(
            project,
            actor=self.scope.actor,
            snapshot=snapshot,
            template=template.pk,
            metadata=body["metadata"],
            secret_env=body["envVars"],
            max_lifetime_s=body["timeout"],
            idle_timeout_s=MAX_LIFETIME_S,
            public=body["network"]["allowPublicTraffic"],
            offline=body["allow_internet_access"] is False,
            **body["size"],
        )
        return Response({"id": session.pk}, status=201)

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Any:
        """Turn a creation's response into E2B's. Done here, a replayed creation waits for the start too."""
        if self.action == "create" and response.status_code == 201:
            response = self._respond_with_token(sessions().get(pk=response.data["id"]), 201)
        return super().finalize_response(request, response, *args, **kwargs)

    def connect(self, request: Request, id: str) -> HttpResponseBase:
        """Return an access token. Resume a paused sandbox with a new timeout, or only extend another's."""
        timeout_s, session = self.parse_body(inputs.ConnectInput)["timeout"], self.get_object()
        with transaction.atomic():
            _lock(session)
            if is_paused := session.state == State.PAUSED:
                lifecycle.resume(session, actor=self.scope.actor)
            lifecycle.set_time_left(session, timeout_s, actor=self.scope.actor, at_least=not is_paused)
        return self._respond_with_token(session, 201 if is_paused else 200)

    def set_timeout(self, request: Request, id: str) -> HttpResponseBase:
        """Make the sandbox end `timeout` seconds from now. Raises InvalidTransition if it is paused."""
        timeout_s, session = self.parse_body(inputs.TimeoutInput)["timeout"], self.get_object()
        if session.state == State.PAUSED:
            raise InvalidTransition("The sandbox is paused. Give connect() the timeout.")
        lifecycle.set_time_left(session, timeout_s, actor=self.scope.actor)
        return render_no_content(session)

    def pause(self, request: Request, id: str) -> HttpResponseBase:
        self.parse_body(inputs.PauseInput)
        session = self.get_object()
        with transaction.atomic():
            _lock_settled(session)
            lifecycle.pause(session, actor=self.scope.actor)
            with suppress(Invalid):  # In E2B a paused sandbox does not time out, so its lifetime is extended.
                lifecycle.set_time_left(session, PAUSE_RETENTION_S, actor=self.scope.actor, at_least=True)
        return self.respond_when_settled(session, render_no_content)

    def destroy(self, request: Request, id: str) -> HttpResponseBase:
        """End the sandbox, and wait briefly for that, so that the next one finds room in the quota."""
        try:
            lifecycle.delete(session := self.get_object(), actor=self.scope.actor)
        except InvalidTransition as error:
            raise NotFound(error.message) from None
        return self.respond_when_settled(session, render_no_content, KILL_WAIT_S)

    def snapshot(self, request: Request, id: str) -> HttpResponseBase:
        name, session = self.parse_body(inputs.SandboxSnapshotInput)["name"], self.get_object()
        with transaction.atomic():
            _lock_settled(session)
            snapshot = lifecycle.take_snapshot(session, name=name, actor=self.scope.actor)
        return self.respond_when_settled(snapshot, snapshots.render_created)

    def _respond_with_token(self, session: Session, status: int) -> HttpResponseBase:
        """Return the sandbox and its access token once it runs, or at the timeout: commands then wait."""

        def render(session: Session) -> JsonResponse:
            if not session.accepts_runs:
                raise InvalidTransition(f"The sandbox {session} is {session.state} ({session.reason}).")
            access = {
                "domain": addresses.domain(),
                "envdAccessToken": tokens.make_token(session.pk, self.key.pk),
            }
            return JsonResponse(dump_identity(session) | access, status=status)

        return self.respond_when_settled(session, render)


def _lock(session: Session) -> None:
    """Reload the session, and lock its row until the transaction ends."""
    session.refresh_from_db(from_queryset=Session.objects.select_for_update(no_key=True))


def _lock_settled(session: Session) -> None:
    """Lock the session. Raise NotReady if it is in transition, as the SDK takes a 409 to mean paused."""
    _lock(session)
    if session.state in session.transitional_states:
        raise NotReady(f"The sandbox is {session.state}.")


def render_no_content(session: Session) -> HttpResponse:
    return HttpResponse(status=204)


def dump_identity(session: Session) -> dict[str, Any]:
    names = {"templateID": session.snapshot_id or session.template.name, "alias": session.template.name}
    return names | {"sandboxID": session.pk, "clientID": "kimo", "envdVersion": ENVD_VERSION}


def dump_sandbox(session: Session) -> dict[str, Any]:
    """Return the session as E2B describes a sandbox. One that is still starting counts as running."""
    is_paused, tier = session.state == State.PAUSED, Tier(0, 0, 0)
    with suppress(Invalid):  # The operator has removed the session's tier.
        tier = get_tier(session.tier)
    return dump_identity(session) | {
        "state": "paused" if is_paused else "running",
        "startedAt": session.started_at or session.created_at,
        "endAt": session.expires_at or timezone.now() + timedelta(seconds=session.max_lifetime_s),
        "expiresAt": min(filter(None, [session.idle_at, session.expires_at])) if is_paused else None,
        "pausedRetentionSeconds": round(PAUSE_RETENTION_S),
        "cpuCount": math.ceil(tier.cpu),
        "memoryMB": tier.memory_mib,
        "diskSizeMB": tier.disk_mib,
        "metadata": {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in session.metadata.items()
        },
    }
