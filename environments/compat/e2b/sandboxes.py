"""E2B's calls that create, list, pause, resume and kill sandboxes, carried out on sessions.

A sandbox has the id of its first session. After a long pause, a later session continues it.
"""

from typing import Any

from django.db.models import Q
from django.db.models.functions import Coalesce
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from django.utils import timezone
from rest_framework.request import Request
from rest_framework.response import Response

from environments.compat.e2b import inputs, metrics, network, snapshots, volumes
from environments.compat.e2b.control import ControlViewSet
from environments.compat.e2b.errors import Unsupported
from environments.compat.e2b.outputs import dump_access, dump_identity, dump_sandbox
from environments.compat.e2b.templates import names
from environments.kinds.sandboxes import deadlines, lifecycle
from environments.kinds.sandboxes.copies import lifecycle as copies
from environments.kinds.sandboxes.egress import lifecycle as egress_lifecycle
from environments.kinds.sandboxes.models import MAX_LIFETIME_S, STARTED, Session, sessions
from environments.kinds.sandboxes.pauses import lifecycle as pauses
from environments.snapshots.models import Snapshot
from kimo.core.errors import InvalidTransition, KimoError, NotFound

KILL_WAIT_S = 10
State = Session.State


class SandboxViewSet(ControlViewSet):
    queryset = sessions()
    # Only creations and forks honour an Idempotency-Key. The SDK sends none with these.
    repeatable = ("connect", "resume", "set_timeout", "pause", "snapshot", "set_retention", "set_network")

    def get_object(self) -> Session:
        """Return the sandbox's session. Raises NotFound, as E2B does, unless it is running or paused."""
        session = pauses.find_latest(self.get_queryset(), self.kwargs["id"], self.scope.actor)
        if not session:
            raise NotFound("There is no such sandbox, or this key cannot see it.")
        if not (session.accepts_runs or pauses.is_paused(session)):
            raise NotFound(f"The sandbox is {session.state} ({session.reason}).")
        return self.record_access(session)

    def list(self, request: Request) -> JsonResponse:
        query = self.parse_query(inputs.SandboxQuery)
        for overdue in self.get_queryset().filter(STARTED, expires_at__lte=timezone.now()):
            deadlines.end_if_overdue(overdue, self.scope.actor)
        by_state = {"running": Q(state__in=Session.queue_states), "paused": pauses.match_paused()}
        in_states = Q(*(by_state[name] for name in set(query["state"].split(","))), _connector=Q.OR)
        rows = self.get_queryset().filter(in_states)
        if "metadata" in query:
            rows = rows.filter(metadata__contains=query["metadata"])
        if "startedAfter" in query:
            started = rows.alias(since=Coalesce("started_at", "created_at"))
            rows = started.filter(since__gte=query["startedAfter"])
        if name := query.get("template"):
            rows = rows.filter(Q(template__name=names.to_kimo_name(name)) | Q(snapshot_id=name))
        return self.paginate(rows, query, dump_sandbox)

    def retrieve(self, request: Request, id: str) -> JsonResponse:
        """Describe the sandbox. Early SDKs connect to a sandbox with this call, so it has the tokens too."""
        lifecycle.record_token_key(session := self.get_object(), self.key.pk)
        return JsonResponse(dump_sandbox(session, id) | dump_access(session, id, self.key))

    def create(self, request: Request) -> Response:
        return self._create(self.parse_body(inputs.SandboxInput))

    def create_v1(self, request: Request) -> Response:
        return self._create(self.parse_body(inputs.SandboxInputV1))

    def fork(self, request: Request, id: str) -> Response:
        """Begin the snapshot that the forks will start from. `finalize_response` waits, and creates them."""
        self.parse_body(inputs.ForkInput)
        return Response({"id": copies.begin_fork(self.get_object(), actor=self.scope.actor).pk}, status=201)

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Any:
        """Turn a creation's response into E2B's. Done here, a replayed creation waits for the start too."""
        if self.action in ("create", "create_v1") and response.status_code == 201:
            session = sessions().get(pk=response.data["id"])
            response = self._respond_with_tokens(session, session.pk, 201)
        elif self.action == "fork" and response.status_code == 201:
            snapshot = Snapshot.objects.get(pk=response.data["id"])
            response = self.respond_when_settled(snapshot, self._render_forks)
        return super().finalize_response(request, response, *args, **kwargs)

    def connect(self, request: Request, id: str) -> HttpResponseBase:
        """Return the tokens. Resume a paused sandbox with a new timeout, or only extend another's."""
        body, session = self.parse_body(inputs.ConnectInput), self.get_object()
        status = 201 if pauses.is_paused(session) else 200
        keeps_memory = session.state == State.PAUSED and body["memory"]
        if keeps_memory and body["size"].get("tier", session.tier) != session.tier:
            raise Unsupported("a change of size that keeps memory", "Resume it with a reboot.")
        session = pauses.resume(
            session, body["timeout"], actor=self.scope.actor, keep_memory=body["memory"], **body["size"]
        )
        lifecycle.record_token_key(session, self.key.pk)
        return self._respond_with_tokens(session, id, status)

    def resume(self, request: Request, id: str) -> HttpResponseBase:
        """Do as `connect` does for early SDKs, which take a 409 to mean that the sandbox was running."""
        if not pauses.is_paused(self.get_object()):
            raise InvalidTransition("The sandbox is already running.")
        return self.connect(request, id)

    def set_timeout(self, request: Request, id: str) -> HttpResponseBase:
        """Make the sandbox time out `timeout` seconds from now. Raises InvalidTransition if it is paused."""
        timeout_s, session = self.parse_body(inputs.TimeoutInput)["timeout"], self.get_object()
        if pauses.is_paused(session):
            raise InvalidTransition("The sandbox is paused. Give connect() the timeout.")
        lifecycle.set_time_left(session, timeout_s, actor=self.scope.actor)
        return render_no_content(session)

    def set_retention(self, request: Request, id: str) -> HttpResponseBase:
        seconds = self.parse_body(inputs.RetentionInput)["pausedRetentionSeconds"]
        pauses.set_retention(session := self.get_object(), seconds, actor=self.scope.actor)
        return render_no_content(session)

    def set_network(self, request: Request, id: str) -> HttpResponseBase:
        body, session = self.parse_body(inputs.NetworkUpdateInput), self.get_object()
        allowed = network.to_egress(session.template, body, body["allow_internet_access"])
        egress_lifecycle.set_egress(session, actor=self.scope.actor, egress=allowed)
        return render_no_content(session)

    def pause(self, request: Request, id: str) -> HttpResponseBase:
        keep_memory, session = self.parse_body(inputs.PauseInput)["memory"], self.get_object()
        pauses.pause(session, actor=self.scope.actor, keep_memory=keep_memory)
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
        snapshot = copies.take_snapshot_with_env(session, name=name, actor=self.scope.actor)
        return self.respond_when_settled(snapshot, snapshots.render_created)

    def metrics(self, request: Request, id: str) -> JsonResponse:
        query = self.parse_query(inputs.MetricsQuery)
        return JsonResponse(metrics.dump_metrics(self.get_object(), **query), safe=False)

    def _create(self, body: dict[str, Any]) -> Response:
        """Create a session from a template or a snapshot. `finalize_response` makes E2B's response of it."""
        project, reference = self.scope.get_project(None), body["templateID"]
        snapshot = snapshots.find_for_start(self.scope, reference)
        template = snapshot.template if snapshot else names.resolve(project.organization_id, reference)
        inputs.check_fits_template(template, body)
        session = lifecycle.create(
            project,
            actor=self.scope.actor,
            snapshot=snapshot,
            template=template.pk,
            metadata=body["metadata"],
            volume_mounts=volumes.resolve_mounts(project, body["volumeMounts"]),
            secret_env=(snapshot.env if snapshot else {}) | body["envVars"],
            max_lifetime_s=body["timeout"],
            idle_timeout_s=MAX_LIFETIME_S,
            public=body["network"]["allowPublicTraffic"],
            **network.to_columns(template, body["network"], body["allow_internet_access"]),
            host_mask=body["network"].get("maskRequestHost", ""),
            token_key_ids=[self.key.pk],
            **body["size"],
            **body["pause_policy"],
        )
        return Response({"id": session.pk}, status=201)

    def _render_forks(self, snapshot: Snapshot) -> JsonResponse:
        """Create the forks of a ready snapshot, and return each one's tokens or error. Raises if unready."""
        snapshots.check_finished(snapshot)
        body = self.parse_body(inputs.ForkInput)
        settings = {"max_lifetime_s": body["timeout"], "token_key_ids": [self.key.pk]}
        results = [
            {"error": {"code": each.status, "message": each.message}}
            if isinstance(each, KimoError)
            else {"sandbox": dump_identity(each, each.pk) | dump_access(each, each.pk, self.key)}
            for each in copies.create_forks(snapshot, body["count"], actor=self.scope.actor, **settings)
        ]
        return JsonResponse(results, status=201, safe=False)

    def _respond_with_tokens(self, session: Session, sandbox_id: str, status: int) -> HttpResponseBase:
        """Return the sandbox and its tokens once it runs, or at the timeout: commands then wait."""

        def render(session: Session) -> JsonResponse:
            if not session.accepts_runs:
                raise InvalidTransition(f"The sandbox {sandbox_id} is {session.state} ({session.reason}).")
            body = dump_identity(session, sandbox_id) | dump_access(session, sandbox_id, self.key)
            return JsonResponse(body, status=status)

        return self.respond_when_settled(session, render)


def render_no_content(session: Session) -> HttpResponse:
    return HttpResponse(status=204)
