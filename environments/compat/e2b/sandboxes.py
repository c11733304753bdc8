"""A sandbox's life, as a session's."""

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
from environments.kinds.sandboxes import clock, lifecycle
from environments.kinds.sandboxes.models import LONGEST_PAUSE, MAX_LIFETIME_S, Session, sessions
from environments.workloads import addresses
from kimo.core.errors import Invalid, InvalidTransition, NotFound, NotReady

# The SDK holds back each feature that this version of E2B's own guest lacked.
ENVD_VERSION = "0.6.4"
KILL_WAIT_S = 10
State = Session.State
STATES = {"running": Session.queue_states, "paused": (State.PAUSED,)}


class Sandboxes(ControlViewSet):
    queryset = sessions()
    # Only a creation's Idempotency-Key is heeded, and the SDK sends no other.
    repeatable = ("connect", "set_timeout", "pause", "snapshot")

    def get_object(self) -> Session:
        """To the SDK, one that has ended does not exist."""
        clock.catch_up(session := super().get_object(), self.scope.actor)
        if not session.takes_runs:
            raise NotFound(f"The sandbox is {session.state} ({session.reason}).")
        return session

    def list(self, request: Request) -> JsonResponse:
        query = self.query(inputs.SandboxQuery)
        states = [state for name in query["state"].split(",") for state in STATES[name]]
        rows = self.get_queryset().filter(state__in=states).exclude(expires_at__lte=timezone.now())
        if "metadata" in query:
            rows = rows.filter(metadata__contains=query["metadata"])
        if "startedAfter" in query:
            rows = rows.filter(created_at__gte=query["startedAfter"])
        if name := query.get("template"):
            rows = rows.filter(Q(template__name=name.lower()) | Q(snapshot_id=name))
        return self.page(rows, query, describe)

    def retrieve(self, request: Request, id: str) -> JsonResponse:
        return JsonResponse(describe(self.get_object()))

    def create(self, request: Request) -> Response:
        body, project = self.body(inputs.SandboxInput), self.scope.project(None)
        snapshot = snapshots.find_for_start(self.scope, body["templateID"])
        template = (
            snapshot.template if snapshot else catalog.resolve(project.organization_id, body["templateID"])
        )
        inputs.check_against(template, body)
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
        """A creation is answered here, so that one which is replayed waits for the start too."""
        if self.action == "create" and response.status_code == 201:
            response = self._hand_over(sessions().get(pk=response.data["id"]), 201)
        return super().finalize_response(request, response, *args, **kwargs)

    def connect(self, request: Request, id: str) -> HttpResponseBase:
        seconds, session = self.body(inputs.ConnectInput)["timeout"], self.get_object()
        with transaction.atomic():
            _hold(session)
            if is_paused := session.state == State.PAUSED:
                lifecycle.resume(session, actor=self.scope.actor)
            lifecycle.end_in(session, seconds, actor=self.scope.actor, at_least=not is_paused)
        return self._hand_over(session, 201 if is_paused else 200)

    def set_timeout(self, request: Request, id: str) -> HttpResponseBase:
        seconds, session = self.body(inputs.TimeoutInput)["timeout"], self.get_object()
        if session.state == State.PAUSED:
            raise InvalidTransition("The sandbox is paused. Give connect() the timeout.")
        lifecycle.end_in(session, seconds, actor=self.scope.actor)
        return no_content(session)

    def pause(self, request: Request, id: str) -> HttpResponseBase:
        self.body(inputs.PauseInput)
        session = self.get_object()
        with transaction.atomic():
            _hold_settled(session)
            lifecycle.pause(session, actor=self.scope.actor)
            with suppress(Invalid):  # To E2B a paused sandbox does not time out.
                lifecycle.end_in(
                    session, LONGEST_PAUSE.total_seconds(), actor=self.scope.actor, at_least=True
                )
        return self.once_settled(session, no_content)

    def destroy(self, request: Request, id: str) -> HttpResponseBase:
        """It waits a little, so that the next sandbox finds this one's place in the quota free."""
        try:
            lifecycle.delete(session := self.get_object(), actor=self.scope.actor)
        except InvalidTransition as ended:
            raise NotFound(ended.message) from None
        return self.once_settled(session, no_content, KILL_WAIT_S)

    def snapshot(self, request: Request, id: str) -> HttpResponseBase:
        name, session = self.body(inputs.SnapshotInput)["name"], self.get_object()
        with transaction.atomic():
            _hold_settled(session)
            snapshot = lifecycle.take_snapshot(session, name=name, actor=self.scope.actor)
        return self.once_settled(snapshot, snapshots.taken)

    def _hand_over(self, session: Session, status: int) -> HttpResponseBase:
        """One that is slow to start is handed over all the same: its commands wait for it."""

        def answer(session: Session) -> JsonResponse:
            if not session.takes_runs:
                raise InvalidTransition(f"The sandbox {session} is {session.state} ({session.reason}).")
            access = {"domain": addresses.domain(), "envdAccessToken": tokens.issue(session, self.key)}
            return JsonResponse(identify(session) | access, status=status)

        return self.once_settled(session, answer)


def _hold(session: Session) -> None:
    """Until the transaction ends, it stays as it is read here."""
    session.refresh_from_db(from_queryset=Session.objects.select_for_update(no_key=True))


def _hold_settled(session: Session) -> None:
    """The SDK tries again after a 503, and would take a 409 for "paused already"."""
    _hold(session)
    if session.state in session.transitional_states:
        raise NotReady(f"The sandbox is {session.state}.")


def no_content(session: Session) -> HttpResponse:
    return HttpResponse(status=204)


def identify(session: Session) -> dict[str, Any]:
    names = {"templateID": session.snapshot_id or session.template.name, "alias": session.template.name}
    return names | {"sandboxID": session.pk, "clientID": "kimo", "envdVersion": ENVD_VERSION}


def describe(session: Session) -> dict[str, Any]:
    is_paused, tier = session.state == State.PAUSED, Tier(0, 0, 0)
    with suppress(Invalid):  # The operator has removed it.
        tier = get_tier(session.tier)
    return identify(session) | {
        "state": "paused" if is_paused else "running",
        "startedAt": session.started_at or session.created_at,
        "endAt": session.expires_at or timezone.now() + timedelta(seconds=session.max_lifetime_s),
        "expiresAt": min(filter(None, [session.idle_at, session.expires_at])) if is_paused else None,
        "pausedRetentionSeconds": round(LONGEST_PAUSE.total_seconds()),
        "cpuCount": math.ceil(tier.cpu),
        "memoryMB": tier.memory_mib,
        "diskSizeMB": tier.disk_mib,
        "metadata": {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in session.metadata.items()
        },
    }
