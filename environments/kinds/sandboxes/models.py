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
from environments.kinds.sandboxes.pause_policy import OnTimeout, PausePolicy
from environments.runs.models import DEFAULT_SLOTS, ExecTarget
from environments.runtime.pod import Pod
from environments.runtime.spec import VOLUME_FOLDER
from environments.snapshots import lifecycle as snapshots
from environments.volumes.models import Volume
from environments.workloads.models import SecretVariables, route_to
from kimo.core.db import counters
from kimo.core.db.schema import due_index, newest_first_index, optional_id_field
from kimo.core.db.state_machine import Columns, Condition
from kimo.core.errors import Invalid
from kimo.core.scheduling import notifications
from kimo.core.scheduling.deadlines import due_soon

DEFAULT_IDLE_S = 900.0
DEFAULT_LIFETIME_S = 86400.0
MAX_LIFETIME_S = 30 * 86400
MAX_PAUSE = timedelta(hours=1)
FREEZE_UNCONFIRMED = "Its node has not confirmed the pause yet"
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
    PAUSED = "paused"


class Cause(NamedTuple):
    """Why a session ends: a code for programs, and a sentence for people."""

    reason: Reason
    detail: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"

    @property
    def is_failure(self) -> bool:
        """Whether the host, the pod or the guest has died, so that nothing is left to stop gracefully."""
        return self.reason in (Reason.HOST_FAILURE, Reason.OOM, Reason.GUEST_PANIC)


class Session(SecretVariables, PausePolicy, ExecTarget):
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
        """Where a session's files are."""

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
    rate_columns = ("thawed_pause_serial", "freeze_problem", "expires_at")

    tier = models.PositiveSmallIntegerField()
    volume = models.ForeignKey(Volume, models.PROTECT, null=True, related_name="+", db_index=False)
    env = models.JSONField(default=dict)
    metadata = models.JSONField(default=dict)
    idle_timeout_s = models.FloatField(default=DEFAULT_IDLE_S)
    max_lifetime_s = models.FloatField(default=DEFAULT_LIFETIME_S)
    preemptible = models.BooleanField(default=False)
    public = models.BooleanField(default=False)
    """Whether its ports can be reached without a key or a login."""
    host_mask = models.CharField(max_length=255, blank=True, default="", db_default="")
    """The Host header that a port asked for by number gets, in which ${PORT} stands for that number."""
    offline = models.BooleanField(default=False)
    """Whether it has no network egress, whatever its template allows."""
    egress = models.JSONField(null=True)
    """What it may reach in place of its template's `egress`, or None."""
    volume_mounts = models.JSONField(default=dict, db_default={})
    """The id of the volume that is mounted at each path."""
    token_key_ids = models.JSONField(default=list, db_default=[])
    """The API keys that were last given an access token for it, which may have signed a file's URL."""
    run_slots = models.PositiveSmallIntegerField(default=DEFAULT_SLOTS)
    restart_of = models.CharField(max_length=32, blank=True)
    """The session that this one continues. Like the snapshot ids, it may outlive the row that it names."""
    snapshot_id = models.CharField(max_length=32, blank=True)
    """The snapshot from which its workspace was restored."""
    final_snapshot = models.BooleanField(null=True, default=None)
    """Whether to take a snapshot at its end. None takes a free one, unless a DELETE ends the session."""
    keeps_files = models.BooleanField(default=False, db_default=False)
    """Whether its DELETE asked for a final snapshot. A restart does not inherit this."""
    discards_files = models.BooleanField(default=False, db_default=False)
    """Whether its owner or staff have asked, at or after its end, that none of its files be kept."""
    name = models.CharField(max_length=100, blank=True, default="", db_default="")
    has_name = models.BooleanField(default=False, db_default=False)
    """Whether `name` refers to this session. It does until a later session takes the name, or a DELETE."""
    line_id = optional_id_field()
    """If it is named, the id of the first session in its chain of restarts. They share it as their host."""

    state = FSMField(choices=State, default=State.PENDING, editable=False)
    state_reason = models.CharField(max_length=32, choices=Reason, blank=True)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    idle_at = models.DateTimeField(null=True)
    """When it ends unless it is used, or if it is paused, unless it is resumed."""
    expires_at = models.DateTimeField(null=True)
    evict_at = models.DateTimeField(null=True)

    pause_serial = models.PositiveIntegerField(default=0, db_column="turn")
    """Raised by each pause and each resume. The guest is sent it, and ignores a call with an older value."""
    applied_pause_serial = models.IntegerField(default=0, db_column="applied_turn")
    """The last `pause_serial` that its pod is known to have applied, or -1 if that is unknown."""
    thawed_pause_serial = models.PositiveIntegerField(default=0, db_column="thawed_turn")
    """The `pause_serial` of the last resume that gave its pod's CPU back, even if the guest was silent."""
    freeze_problem = models.TextField(blank=True, default="", db_default="")
    """Why its pod may have kept its CPU in the last pause. The paused price applies only if this is empty."""
    has_paused_capture = models.BooleanField(default=False, db_default=False)
    """Whether a snapshot is being captured during its pause. Only its guest runs meanwhile."""
    troubled_since = models.DateTimeField(null=True)
    """Since when its pod has failed to start, pause, resume or go away, as its last transition requires."""
    node = models.TextField(blank=True)

    last_snapshot_id = models.CharField(max_length=32, blank=True)
    final_snapshot_id = models.CharField(max_length=32, blank=True)
    workspace = models.CharField(
        max_length=8, choices=Workspace, default=Workspace.STORED, db_default="in_pod"
    )
    taken_workspace_id = optional_id_field()
    """The id of an earlier session's workspace, if it took over that folder for lack of a snapshot."""
    has_run_command = models.BooleanField(default=False, db_default=False)
    """Whether its template's command has started, which may write files before the session is running."""
    workspace_kept_until = models.DateTimeField(null=True)
    """Until when its workspace is kept on the shared volume, because its final snapshot has failed."""
    pending_end = models.JSONField(null=True)
    """The Cause with which it will end once the capture that is under way has finished."""

    class Meta:
        constraints = [
            models.UniqueConstraint("project", Upper("name"), condition=Q(has_name=True), name="session_name")
        ]
        indexes = [
            models.Index(fields=["line_id"], condition=Q(has_name=True), name="session_by_line"),
            models.Index(
                fields=["final_snapshot_id"], condition=~Q(sealed_secret_env=""), name="session_with_secrets"
            ),
            newest_first_index(name="session_list"),
            newest_first_index("organization", name="session_by_org"),
            newest_first_index("project", name="session_by_project"),
            newest_first_index("state", name="session_by_state"),
            models.Index(Least("idle_at", "expires_at", "evict_at"), condition=STARTED, name="session_clock"),
            due_index("session_due"),
            models.Index(fields=["organization"], condition=LIVE, name="session_live"),
            models.Index(fields=["organization"], condition=Q(workspace="stored"), name="session_stored"),
            models.Index(fields=["pod_ip"], condition=STARTED, name="session_address"),
            models.Index(fields=["volume"], condition=Q(volume__isnull=False), name="session_by_volume"),
        ]

    @transition(state, source=State.PENDING, target=State.PROVISIONING)
    def provision(self) -> None: ...

    @transition(state, source=State.PROVISIONING, target=State.RUNNING)
    def mark_running(self, pod: Pod, guest: Contact) -> Columns:
        now = timezone.now()
        lifetime = {"started_at": now, "expires_at": now + timedelta(seconds=self.max_lifetime_s)}
        location = {**route_to(pod), "node": pod.node, "guest_contact": guest, "troubled_since": None}
        workspace = self.Workspace.IN_POD if pod.loses_workspace else self.Workspace.STORED
        return {**location, **lifetime, "workspace": workspace, "idle_at": self.idle_from_now()}

    @transition(state, source=State.RUNNING, target=State.PAUSED)
    def pause(self, is_lasting: bool = False) -> Columns:
        """Pause it. A lasting pause outlives the session's lifetime, and keeps its files after the hour."""
        # A pod that has not got its CPU back since the last pause is as that pause left it.
        unconfirmed = {"freeze_problem": FREEZE_UNCONFIRMED} if self.is_thawed else {}
        now = timezone.now()
        columns = self._pause_columns(idle_at=now + MAX_PAUSE) | unconfirmed | {"paused_at": now}
        if not (is_lasting and self.started_at):
            return columns
        needed_s = (now + MAX_PAUSE - self.started_at).total_seconds() + 1
        lifetime_s = min(max(needed_s, self.max_lifetime_s), MAX_LIFETIME_S)
        expires_at = self.started_at + timedelta(seconds=lifetime_s)
        return columns | self.id_as_name_columns() | {"max_lifetime_s": lifetime_s, "expires_at": expires_at}

    @transition(state, source=State.PAUSED, target=State.RUNNING)
    def resume(self) -> Columns:
        return self._pause_columns(idle_at=self.idle_from_now())

    @transition(state, source=State.RUNNING, target=State.SNAPSHOTTING)
    def snapshot(self, snapshot_id: str) -> Columns:
        return {"last_snapshot_id": snapshot_id}

    @transition(state, source=State.SNAPSHOTTING, target=State.RUNNING)
    def finish_capture(self, last_snapshot_id: str) -> Columns:
        return {"last_snapshot_id": last_snapshot_id, "idle_at": self.idle_from_now(), "due_at": due_soon()}

    @transition(state, source=[State.RUNNING, State.PAUSED], target=State.STOPPING)
    def stop(self, cause: Cause, final_snapshot_id: str = "") -> Columns:
        return self._end_columns(cause, final_snapshot_id)

    @transition(state, source=State.STOPPING, target=State.STOPPED)
    def finish(self) -> Columns:
        return {"ended_at": timezone.now()}

    @transition(state, source=State.RUNNING, target=State.EXPIRED)
    def expire(self, cause: Cause, final_snapshot_id: str = "") -> Columns:
        return {**self._end_columns(cause, final_snapshot_id), "ended_at": self.expires_at}

    @transition(state, source=[State.RUNNING, *transitional_states], target=State.FAILED)
    def fail(self, cause: Cause, final_snapshot_id: str = "") -> Columns:
        columns = self._end_columns(cause, final_snapshot_id or self.final_snapshot_id)
        return {**columns, "ended_at": timezone.now()}

    def _pause_columns(self, idle_at: datetime) -> Columns:
        """Return the columns that both a pause and a resume write, so that a reconcile applies the change."""
        due = {"troubled_since": None, "due_at": due_soon()}
        return {"pause_serial": self.pause_serial + 1, "idle_at": idle_at, "guest_wanted_since": None, **due}

    def _end_columns(self, cause: Cause, final_snapshot_id: str) -> Columns:
        """Return the columns that every end writes. Secrets stay only with a snapshot, for a restart."""
        unrouted = {**route_to(None), **self.cleared_guest_columns(), "idle_at": None}
        kept: Columns = {"final_snapshot_id": final_snapshot_id}
        kept = kept if final_snapshot_id else {"sealed_secret_env": ""}
        if self.state in self.run_states or not self.paused_at:
            kept |= {"paused_at": timezone.now()}
        if self.loses_name(cause):
            kept |= {"has_name": False}
        return unrouted | kept | {"state_reason": cause.reason, "troubled_since": None, "due_at": due_soon()}

    def id_as_name_columns(self) -> Columns:
        """Return the columns that name the session after its id, or none if it has a name."""
        return {} if self.has_name else {"name": self.pk, "line_id": self.pk, "has_name": True}

    def loses_name(self, cause: Cause) -> bool:
        """Return whether it was named only for a pause, and has since run to a timeout that is to end it."""
        has_timed_out = cause.reason in (Reason.MAX_LIFETIME, Reason.IDLE_TIMEOUT)
        is_to_end = self.state == self.State.RUNNING and self.on_timeout == OnTimeout.END
        return self.has_id_as_name and has_timed_out and is_to_end

    def on_transition(self) -> None:
        """Drop the hold on its snapshot once it is past starting, and free its quota once it has ended."""
        if self.snapshot_id and self.state not in STARTING_STATES:
            snapshots.remove_hold(self.pk)
        if not self.live:
            for counter in self.quota_counters:
                counters.decrement(counter)

    def update_if_current(self, *where: Condition, **columns: Any) -> bool:
        """Write as any state machine does, and also announce the change under the id of its name's host."""
        won = super().update_if_current(*where, **columns)
        if won and self.route_id != self.pk:
            notifications.publish_change(self.route_id)
        return won

    def precondition(self) -> Q:
        unchanged = Q(pause_serial=self.pause_serial, last_snapshot_id=self.last_snapshot_id)
        return super().precondition() & unchanged & Q(has_paused_capture=self.has_paused_capture)

    def get_rate(self) -> Rate | None:
        """Return what it costs now, or None.

        Compute is charged until a paused pod is known to have no CPU, and once a resumed one has it back.
        """
        if self.state != self.State.PAUSED:
            return self.compute_rate(self.tier, self.expires_at) if self.is_thawed else None
        ends_by = min(filter(None, [self.idle_at, self.expires_at]))
        if self.freeze_problem:
            return self.compute_rate(self.tier, ends_by)
        with suppress(Invalid):  # The operator has removed its tier.
            tier = get_tier(self.tier)
            return Rate(meters.PAUSED, (tier.memory_mib + tier.disk_mib) * 2**20, self.generation, ends_by)
        return None

    @property
    def name_on_bill(self) -> str:
        return self.template.name

    def idle_from_now(self) -> datetime:
        """Return the `idle_at` of a session that is used now."""
        return timezone.now() + timedelta(seconds=self.idle_timeout_s)

    def event_data(self) -> dict[str, Any]:
        data = super().event_data() | {"state_reason": self.state_reason or None}
        data |= {"state_detail": self.state_detail, "tier": self.tier, "metadata": self.metadata}
        data |= {"evict_at": self.evict_at, "final_snapshot_id": self.final_snapshot_id or None}
        return data | {"name": self.name or None}

    @property
    def state_detail(self) -> str:
        """The text of `reason` without an end's code, and why a pause still costs the running price."""
        detail = self.reason.removeprefix(f"{self.state_reason}: ")
        if self.state == self.State.PAUSED and self.freeze_problem:
            return f"{detail}. {self.freeze_problem}, so it is charged at the running price"
        return detail

    @property
    def has_id_as_name(self) -> bool:
        """Whether it has a name only in order to outlast a pause. No user can choose an id as a name."""
        return self.has_name and self.name == self.line_id

    @property
    def is_being_captured(self) -> bool:
        """Whether a snapshot is reading its pod's files, so that a resume or an end must wait."""
        is_paused = self.state == self.State.PAUSED
        return self.has_paused_capture if is_paused else self.state == self.State.SNAPSHOTTING

    @property
    def is_thawed(self) -> bool:
        """Whether its pod has got its CPU back since the last pause, or has never been paused."""
        return self.thawed_pause_serial == self.pause_serial

    @property
    def started(self) -> bool:
        return self.state in STARTED_STATES

    @property
    def is_pausing_or_resuming(self) -> bool:
        """Whether its pod has yet to apply the last pause or resume."""
        return self.started and self.applied_pause_serial != self.pause_serial

    @property
    def is_transitional(self) -> bool:
        return super().is_transitional or self.is_pausing_or_resuming

    @property
    def is_up(self) -> bool:
        """Whether it takes commands and files now. During a capture they wait, to stay out of it."""
        return self.is_serving and self.state != self.State.SNAPSHOTTING

    @property
    def is_serving(self) -> bool:
        """Whether the gateway may forward requests to it, as it may during a capture."""
        return self.state in self.run_states and not self.is_pausing_or_resuming

    @property
    def snapshot_columns(self) -> dict[str, Any]:
        """The columns that tell a new snapshot of this session where it comes from."""
        parent = self.last_snapshot_id or self.snapshot_id or self.template.starting_snapshot_id
        return {"project_id": self.project_id, "source_id": self.pk, "tier": self.tier, "parent_id": parent}

    @property
    def accepts_runs(self) -> bool:
        return super().accepts_runs or self.state == self.State.PAUSED

    @property
    def run_variables(self) -> dict[str, str]:
        return self.env | (self.secret_env or {})

    @property
    def own_tier(self) -> int:
        return self.tier

    @property
    def disk_limit_bytes(self) -> int | None:
        with suppress(Invalid):  # The operator has removed its tier.
            return get_tier(self.tier).disk_mib * 2**20
        return None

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
        """The URL of each HTTP port, while the session is live or a request could wake its name."""
        return super().urls if self.live or (self.has_name and self.final_snapshot_id) else {}

    @property
    def wants_final_snapshot(self) -> bool | None:
        """Whether its owner asked for a final snapshot, at creation or deletion. None if they never said."""
        return self.keeps_files or self.final_snapshot

    @property
    def volumes_by_path(self) -> dict[str, str]:
        """The id of each volume that it mounts, including `volume`."""
        return self.volume_mounts | ({VOLUME_FOLDER: self.volume_id} if self.volume_id else {})

    @property
    def workspace_id(self) -> str:
        return self.taken_workspace_id or self.pk

    @property
    def is_workspace_kept(self) -> bool:
        """Whether it has ended, and its workspace is kept because its final snapshot has failed."""
        return self.workspace == self.Workspace.STORED and self.workspace_kept_until is not None

    @property
    def may_use_file_server(self) -> bool:
        """Whether its kept workspace may be changed: not during a retried capture, which could miss that."""
        final = snapshots.find(self.final_snapshot_id) if self.is_workspace_kept else None
        return final is not None and final.state == final.State.ERROR

    @property
    def quota_counters(self) -> tuple[str, str]:
        """The counters of live sessions that include it. Change them in this order, to avoid deadlocks."""
        return f"sessions/{self.organization_id}", f"sessions/{self.project_id}"


def sessions() -> models.QuerySet[Session]:
    """Return all sessions, joined to the project and the template that nearly every caller reads."""
    return Session.objects.select_related("project", "template")
