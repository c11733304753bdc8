from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db import models
from django.db.models import Q
from django.db.models.functions import Least, Upper
from django.utils import timezone
from django_fsm import FSMField, transition

from billing import meters
from billing.metered import Rate
from billing.tiers import get_tier
from environments.controller.guests import Contact
from environments.runs.models import DEFAULT_SLOTS, ExecTarget
from environments.runtime.pod import Pod
from environments.snapshots import lifecycle as snapshots
from environments.volumes.models import Volume
from environments.workloads.models import SecretVariables, route_to
from kimo.core.db import counters
from kimo.core.db.state_machine import Columns, Condition
from kimo.core.errors import Invalid
from kimo.core.scheduling import notifications
from kimo.core.scheduling.deadlines import due_soon

DEFAULT_IDLE_S = 900.0
DEFAULT_LIFETIME_S = 86400.0
MAX_LIFETIME_S = 30 * 86400
LONGEST_PAUSE = timedelta(hours=1)
STARTING_STATES = ("pending", "provisioning")
STARTED_STATES = ("running", "paused", "snapshotting")
LIVE_STATES = (*STARTING_STATES, *STARTED_STATES, "stopping")
LIVE = Q(state__in=LIVE_STATES)
STARTED = Q(state__in=STARTED_STATES)


class Reason(models.TextChoices):
    CLIENT_DELETE = "client_delete"
    IDLE_TIMEOUT = "idle_timeout"
    MAX_LIFETIME = "max_lifetime"
    HOST_FAILURE = "host_failure"
    HOST_MAINTENANCE = "host_maintenance"
    OOM = "oom"
    GUEST_PANIC = "guest_panic"
    POLICY_VIOLATION = "policy_violation"
    SPEND_CAP = "spend_cap"
    QUOTA_EXCEEDED = "quota_exceeded"
    PROVISION_TIMEOUT = "provision_timeout"
    CAPACITY_UNAVAILABLE = "capacity_unavailable"
    OPERATOR_TERMINATED = "operator_terminated"


class Cause(NamedTuple):
    """Why a session ends."""

    reason: Reason
    detail: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"

    @property
    def is_failure(self) -> bool:
        """Something gave out, so there is nothing left to stop."""
        return self.reason in (Reason.HOST_FAILURE, Reason.OOM, Reason.GUEST_PANIC)


class Session(SecretVariables, ExecTarget):
    class State(models.TextChoices):
        PENDING = "pending"
        PROVISIONING = "provisioning"
        RUNNING = "running"
        PAUSED = "paused"
        SNAPSHOTTING = "snapshotting"
        STOPPING = "stopping"
        STOPPED = "stopped"
        FAILED = "failed"
        EXPIRED = "expired"

    class Workspace(models.TextChoices):
        """Where its files are."""

        STORED = "stored", "on the shared volume"
        REMOVING = "removing", "being removed from there"
        REMOVED = "removed", "removed"
        MOVED = "moved", "taken over by a later session"
        IN_POD = "in_pod", "on its pod's own disk, as an earlier release had it"

    id_prefix = "ses"
    kind = "session"
    transitional_states = (*STARTING_STATES, State.SNAPSHOTTING, State.STOPPING)
    live_states = (State.RUNNING, *transitional_states, State.PAUSED)
    run_states = (State.RUNNING, State.SNAPSHOTTING)
    queue_states = (*STARTING_STATES, *run_states)
    pod_states = (State.PROVISIONING, *STARTED_STATES)
    extra_events = ("drain_notice",)
    billed_states = STARTED_STATES
    rate_columns = ("thawed_turn", "expires_at")

    tier = models.PositiveSmallIntegerField()
    volume = models.ForeignKey(Volume, models.PROTECT, null=True, related_name="+", db_index=False)
    env = models.JSONField(default=dict)
    metadata = models.JSONField(default=dict)
    idle_timeout_s = models.FloatField(default=DEFAULT_IDLE_S)
    max_lifetime_s = models.FloatField(default=DEFAULT_LIFETIME_S)
    preemptible = models.BooleanField(default=False)
    public = models.BooleanField(default=False)
    """Whether its ports take visitors who have no key."""
    offline = models.BooleanField(default=False)
    """Whether it goes without its template's egress."""
    run_slots = models.PositiveSmallIntegerField(default=DEFAULT_SLOTS)
    restart_of = models.CharField(max_length=32, blank=True)
    """An id, which stays when that session has been removed. So do those of snapshots."""
    snapshot_id = models.CharField(max_length=32, blank=True)
    """What it began as."""
    final_snapshot = models.BooleanField(null=True, default=None)
    """None means that it takes a free one, unless it is deleted."""
    keeps_files = models.BooleanField(default=False, db_default=False)
    """Its DELETE has asked for a final snapshot. Sessions that carry on from it do not inherit this."""
    discards_files = models.BooleanField(default=False, db_default=False)
    """Its owner or staff have said, at or after its end, that nothing of it is to be kept."""
    name = models.CharField(max_length=100, blank=True, default="", db_default="")
    has_name = models.BooleanField(default=False, db_default=False)
    """Whether its name means this session, which is so until a later one takes the name."""
    line_id = models.CharField(max_length=32, blank=True, default="", db_default="")
    """For a named one, the id of the first of the sessions that have carried on from each other."""

    state = FSMField(choices=State, default=State.PENDING, editable=False)
    state_reason = models.CharField(max_length=32, choices=Reason, blank=True)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    idle_at = models.DateTimeField(null=True)
    """While it is paused, the end of the hour."""
    expires_at = models.DateTimeField(null=True)
    evict_at = models.DateTimeField(null=True)

    turn = models.PositiveIntegerField(default=0)
    """Raised by each pause and each resume."""
    applied_turn = models.IntegerField(default=0)
    """The last that its pod is known to have followed."""
    thawed_turn = models.PositiveIntegerField(default=0)
    """The last resume for which its pod has had its CPU back, whatever its guest made of that."""
    troubled_since = models.DateTimeField(null=True)
    """Since when its pod has failed to follow its last arrow."""
    node = models.TextField(blank=True)

    last_snapshot_id = models.CharField(max_length=32, blank=True)
    final_snapshot_id = models.CharField(max_length=32, blank=True)
    workspace = models.CharField(
        max_length=8, choices=Workspace, default=Workspace.STORED, db_default="in_pod"
    )
    taken_workspace_id = models.CharField(max_length=32, blank=True, default="", db_default="")
    """The folder of an earlier session, if it has taken that over in the place of a snapshot."""
    has_run_command = models.BooleanField(default=False, db_default=False)
    """Whether its template's command has started, which may write files before the session is running."""
    workspace_kept_until = models.DateTimeField(null=True)
    """Set when its final snapshot has failed."""
    pending_end = models.JSONField(null=True)
    """The cause of an end that waits for a capture."""

    class Meta:
        constraints = [
            models.UniqueConstraint("project", Upper("name"), condition=Q(has_name=True), name="session_name")
        ]
        indexes = [
            models.Index(fields=["line_id"], condition=Q(has_name=True), name="session_by_line"),
            models.Index(
                fields=["final_snapshot_id"], condition=~Q(sealed_secret_env=""), name="session_with_secrets"
            ),
            models.Index(fields=["-created_at", "-id"], name="session_list"),
            models.Index(fields=["organization", "-created_at", "-id"], name="session_by_org"),
            models.Index(fields=["project", "-created_at", "-id"], name="session_by_project"),
            models.Index(fields=["state", "-created_at", "-id"], name="session_by_state"),
            models.Index(Least("idle_at", "expires_at", "evict_at"), condition=STARTED, name="session_clock"),
            models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="session_due"),
            models.Index(fields=["pod_ip"], condition=STARTED, name="session_address"),
            models.Index(fields=["volume"], condition=Q(volume__isnull=False), name="session_by_volume"),
        ]

    def __str__(self) -> str:
        return self.pk

    @transition(state, source=State.PENDING, target=State.PROVISIONING)
    def place(self) -> None: ...

    @transition(state, source=State.PROVISIONING, target=State.RUNNING)
    def run(self, pod: Pod, guest: Contact) -> Columns:
        now = timezone.now()
        clock = {"started_at": now, "expires_at": now + timedelta(seconds=self.max_lifetime_s)}
        place = {**route_to(pod), "node": pod.node, "guest_contact": guest, "troubled_since": None}
        workspace = self.Workspace.IN_POD if pod.loses_workspace else self.Workspace.STORED
        return {**place, **clock, "workspace": workspace, "idle_at": self.idle_from_now()}

    @transition(state, source=State.RUNNING, target=State.PAUSED)
    def pause(self) -> Columns:
        return self._next_turn(idle_at=timezone.now() + LONGEST_PAUSE)

    @transition(state, source=State.PAUSED, target=State.RUNNING)
    def resume(self) -> Columns:
        return self._next_turn(idle_at=self.idle_from_now())

    @transition(state, source=State.RUNNING, target=State.SNAPSHOTTING)
    def snapshot(self, snapshot_id: str) -> Columns:
        return {"last_snapshot_id": snapshot_id}

    @transition(state, source=State.SNAPSHOTTING, target=State.RUNNING)
    def finish_capture(self, last_snapshot_id: str) -> Columns:
        return {"last_snapshot_id": last_snapshot_id, "idle_at": self.idle_from_now(), "due_at": due_soon()}

    @transition(state, source=[State.RUNNING, State.PAUSED], target=State.STOPPING)
    def stop(self, cause: Cause, final_snapshot_id: str = "") -> Columns:
        return self._closed(cause, final_snapshot_id)

    @transition(state, source=State.STOPPING, target=State.STOPPED)
    def finish(self) -> Columns:
        return {"ended_at": timezone.now()}

    @transition(state, source=State.RUNNING, target=State.EXPIRED)
    def expire(self, cause: Cause, final_snapshot_id: str = "") -> Columns:
        return {**self._closed(cause, final_snapshot_id), "ended_at": self.expires_at}

    @transition(
        state,
        source=[*STARTING_STATES, State.RUNNING, State.SNAPSHOTTING, State.STOPPING],
        target=State.FAILED,
    )
    def fail(self, cause: Cause, final_snapshot_id: str = "") -> Columns:
        return {
            **self._closed(cause, final_snapshot_id or self.final_snapshot_id),
            "ended_at": timezone.now(),
        }

    def _next_turn(self, idle_at: datetime) -> Columns:
        return {"turn": self.turn + 1, "idle_at": idle_at, "guest_wanted_since": None, **self._fresh_start()}

    def _closed(self, cause: Cause, final_snapshot_id: str) -> Columns:
        """Its secrets are kept for as long as its files are, for the session that carries on from it."""
        cut_off = {**route_to(None), **self.without_guest(), "idle_at": None}
        kept = {"final_snapshot_id": final_snapshot_id} if final_snapshot_id else {"sealed_secret_env": ""}
        return {**cut_off, **kept, "state_reason": cause.reason, **self._fresh_start()}

    def _fresh_start(self) -> Columns:
        return {"troubled_since": None, "due_at": due_soon()}

    def on_transition(self) -> None:
        if self.snapshot_id and self.state not in STARTING_STATES:
            snapshots.let_go(self.pk)
        if not self.live:
            for counter in self.counters:
                counters.decrement(counter)

    def update_if_current(self, *where: Condition, **columns: Any) -> bool:
        if (won := super().update_if_current(*where, **columns)) and self.route_id != self.pk:
            notifications.publish_change(self.route_id)
        return won

    def precondition(self) -> Q:
        return super().precondition() & Q(turn=self.turn, last_snapshot_id=self.last_snapshot_id)

    def rate(self) -> Rate | None:
        """After a resume, compute counts from when the pod has its CPU back."""
        if self.state != self.State.PAUSED:
            return self.compute_rate(self.tier, self.expires_at) if self.thawed_turn == self.turn else None
        with suppress(Invalid):  # The operator has removed its tier.
            tier = get_tier(self.tier)
            ends_by = min(filter(None, [self.idle_at, self.expires_at]))
            return Rate(meters.PAUSED, (tier.memory_mib + tier.disk_mib) * 2**20, self.generation, ends_by)
        return None

    @property
    def name_on_bill(self) -> str:
        return self.template.name

    def idle_from_now(self) -> datetime:
        return timezone.now() + timedelta(seconds=self.idle_timeout_s)

    def event_data(self) -> dict[str, Any]:
        why = {"state_reason": self.state_reason or None, "state_detail": self.state_detail}
        return (
            super().event_data()
            | why
            | {"tier": self.tier, "metadata": self.metadata, "evict_at": self.evict_at}
            | {"final_snapshot_id": self.final_snapshot_id or None, "name": self.name or None}
        )

    @property
    def state_detail(self) -> str:
        return self.reason.removeprefix(f"{self.state_reason}: ")

    @property
    def live(self) -> bool:
        return self.state in LIVE_STATES

    @property
    def started(self) -> bool:
        return self.state in STARTED_STATES

    @property
    def is_turning(self) -> bool:
        """Whether its pod has yet to follow a pause or a resume."""
        return self.started and self.applied_turn != self.turn

    @property
    def is_transitional(self) -> bool:
        return super().is_transitional or self.is_turning

    @property
    def is_up(self) -> bool:
        """A command or a file that comes after a snapshot was asked for waits, and so is not in it."""
        return self.is_serving and self.state != self.State.SNAPSHOTTING

    @property
    def is_serving(self) -> bool:
        return self.state in self.run_states and not self.is_turning

    @property
    def lineage(self) -> dict[str, Any]:
        """What a snapshot of it is told of where it comes from."""
        parent_id = self.last_snapshot_id or self.snapshot_id or self.template.starting_snapshot_id
        return {
            "project_id": self.project_id,
            "source_id": self.pk,
            "tier": self.tier,
            "parent_id": parent_id,
        }

    @property
    def takes_runs(self) -> bool:
        return super().takes_runs or self.state == self.State.PAUSED

    @property
    def run_variables(self) -> dict[str, str]:
        return self.env | (self.secret_env or {})

    @property
    def room_bytes(self) -> int:
        return get_tier(self.tier).disk_mib * 2**20

    @property
    def idle_s(self) -> float:
        return self.idle_timeout_s

    @property
    def route_id(self) -> str:
        return self.line_id or self.pk

    @property
    def host(self) -> str:
        return self.route_id

    @property
    def urls(self) -> dict[str, str]:
        return super().urls if self.live or (self.has_name and self.final_snapshot_id) else {}

    @property
    def wants_final_snapshot(self) -> bool | None:
        """What its owner has chosen, when making it or when deleting it. None if they have not."""
        return self.keeps_files or self.final_snapshot

    @property
    def workspace_id(self) -> str:
        return self.taken_workspace_id or self.pk

    @property
    def is_workspace_kept(self) -> bool:
        """Whether it has ended, and its workspace is kept because its final snapshot has failed."""
        return self.workspace == self.Workspace.STORED and self.workspace_kept_until is not None

    @property
    def may_use_file_server(self) -> bool:
        """While its final snapshot is tried again, a change could miss that, and so be lost."""
        final = snapshots.find(self.final_snapshot_id) if self.is_workspace_kept else None
        return final is not None and final.state == final.State.ERROR

    @property
    def counters(self) -> tuple[str, str]:
        """Always taken and given back in this order, or two transactions would deadlock."""
        return f"sessions/{self.organization_id}", f"sessions/{self.project_id}"


def sessions() -> models.QuerySet[Session]:
    """With the rows that nearly every caller goes on to read."""
    return Session.objects.select_related("project", "template")
