import math
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.utils import timezone
from django_fsm import FSMField, transition

from billing.metered import Rate
from environments.runs.models import ExecTarget
from environments.runtime.pod import Pod
from environments.workloads import addresses, sizes
from environments.workloads.models import route_to
from kimo.core import crypto
from kimo.core.db import counters
from kimo.core.db.schema import due_index, newest_first_index
from kimo.core.db.state_machine import Columns
from kimo.core.networks import host_and_port
from kimo.core.scheduling.deadlines import due_soon
from projects.models import Project

MAX_TEAM = 256
EXPIRY_WARNING = timedelta(seconds=60)
STARTED_STATES = ("Running", "Unhealthy", "Expiring")
LIVE_STATES = ("Pending", "Creating", *STARTED_STATES)
LIVE = Q(state__in=LIVE_STATES)


class Seat(models.Model):
    """A team's place at one challenge. Its name never changes, and stands for the team's newest instance."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="+", db_index=False)
    template_name = models.CharField(max_length=40)
    team = models.CharField(max_length=MAX_TEAM, db_collation="C")
    name = models.CharField(max_length=100)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["project", "team", "template_name"], name="seat_once"),
            models.UniqueConstraint(fields=["project", "name"], name="seat_name"),
        ]

    def __str__(self) -> str:
        return self.name


class Instance(ExecTarget):
    class State(models.TextChoices):
        PENDING = "Pending"
        CREATING = "Creating"
        RUNNING = "Running"
        UNHEALTHY = "Unhealthy"
        EXPIRING = "Expiring"
        EXPIRED = "Expired"
        FAILED = "Failed"
        DELETED = "Deleted"

    id_prefix = "ins"
    kind = "instance"
    transitional_states = (State.PENDING, State.CREATING)
    live_states = (State.RUNNING, State.PENDING, State.CREATING, State.UNHEALTHY, State.EXPIRING)
    pod_states = (State.CREATING, *STARTED_STATES)
    billed_states = STARTED_STATES
    rate_columns = ("restarting", "expires_at")
    run_states = STARTED_STATES
    queue_states = LIVE_STATES
    outlives_guest = True

    seat = models.ForeignKey(Seat, models.PROTECT, related_name="instances")
    sealed_flag = models.TextField()
    flag_digest = models.CharField(max_length=64, unique=True, db_collation="C")

    state = FSMField(choices=State, default=State.PENDING, editable=False)
    ttl_override = models.FloatField(null=True)
    ends_by = models.DateTimeField(null=True)
    """A time at which the instance ends whatever its TTL, as it does at its project's closing time."""
    started_at = models.DateTimeField(null=True)
    expires_at = models.DateTimeField(null=True)

    host = models.CharField(max_length=63, unique=True, default=addresses.secret_host, db_collation="C")
    node_address = models.TextField(blank=True)
    """The host of TCP endpoints. Any node serves them, so it changes only after a failure, not a restart."""
    public_ports = models.JSONField(default=dict)

    restarting = models.BooleanField(default=False)
    health_changed_at = models.DateTimeField(default=timezone.now)
    """When the instance last gained or lost its route."""
    crashing_since = models.DateTimeField(null=True)
    # The database's default lets the previous release insert rows during an upgrade.
    guest_problem = models.TextField(blank=True, default="", db_default="")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["seat"], condition=LIVE, name="one_live_instance")]
        indexes = [
            newest_first_index(name="instance_list"),
            newest_first_index("organization", name="instance_by_org"),
            newest_first_index("project", name="instance_by_project"),
            newest_first_index("state", name="instance_by_state"),
            models.Index(fields=["state", "expires_at"], condition=LIVE, name="instance_clock"),
            due_index("instance_due"),
            models.Index(fields=["organization"], condition=LIVE, name="instance_live"),
            models.Index(fields=["pod_ip"], condition=LIVE, name="instance_address"),
        ]

    def __str__(self) -> str:
        return self.seat.name

    @transition(state, source=State.PENDING, target=State.CREATING)
    def create(self) -> Columns:
        return {"due_at": due_soon()}

    @transition(state, source=State.CREATING, target=State.RUNNING)
    def run(self, pod: Pod) -> Columns:
        """Route to the ready pod, and start the instance's lifetime from now."""
        self.started_at = timezone.now()
        times = {"started_at": self.started_at, "expires_at": self.expiry_for(self.ttl)}
        return {**self.route_columns(pod), **times, "node_address": pod.node_address}

    @transition(state, source=State.RUNNING, target=State.UNHEALTHY)
    def mark_unhealthy(self) -> Columns:
        return self.route_columns(None)

    @transition(state, source=State.UNHEALTHY, target=State.RUNNING)
    def recover(self, pod: Pod) -> Columns:
        return self.route_columns(pod) | ({} if self.restarting else {"node_address": pod.node_address})

    @transition(state, source=[State.RUNNING, State.UNHEALTHY], target=State.EXPIRING)
    def mark_expiring(self) -> None: ...

    @transition(state, source=State.EXPIRING, target=State.RUNNING)
    def postpone_expiry(self) -> Columns:
        return {"due_at": due_soon()}  # An EXPIRING instance does not show its health, so check it again.

    @transition(state, source=State.EXPIRING, target=State.EXPIRED)
    def expire(self) -> Columns:
        return self.columns_without_pod()

    @transition(state, source=list(LIVE_STATES), target=State.FAILED)
    def fail(self, last_logs: str = "") -> Columns:
        return {**self.columns_without_pod(), "last_logs": last_logs}

    @transition(state, source=list(LIVE_STATES), target=State.DELETED)
    def remove(self) -> Columns:
        return self.columns_without_pod()

    def on_transition(self) -> None:
        """Release the instance's share of the template's and the team's limits once it has ended."""
        if not self.live:
            counters.decrement(self.template_counter)  # Always lock in this order, to avoid deadlock.
            counters.decrement(self.team_counter)

    def precondition(self) -> Q:
        lifetime = Q(ttl_override=self.ttl_override, ends_by=self.ends_by, expires_at=self.expires_at)
        return super().precondition() & lifetime

    def get_rate(self) -> Rate | None:
        """Return the compute rate, or None during a restart, which is free until it turns UNHEALTHY."""
        is_starting = self.restarting and self.state != self.State.UNHEALTHY
        return None if is_starting else self.compute_rate(self.definition.tier, self.expires_at)

    def route_columns(self, pod: Pod | None) -> Columns:
        """Return the columns that route to the pod, or to nothing unless it serves, and make the row due."""
        columns = {**route_to(pod), "due_at": due_soon()}
        if bool(columns["pod_ip"]) != bool(self.pod_ip):
            columns["health_changed_at"] = timezone.now()
        return columns | ({"restarting": False} if columns["pod_ip"] else {})

    def columns_without_pod(self) -> Columns:
        """Return the columns that forget the route and the guest of a pod that is to be removed."""
        return self.route_columns(None) | self.cleared_guest_columns()

    def expiry_for(self, ttl_s: float) -> datetime | None:
        """Return when this TTL would end the instance, capped by closing times, or None before it starts."""
        if self.started_at is None:
            return None
        ends = [self.started_at + timedelta(seconds=ttl_s), self.ends_by, self.project.closes_at]
        return max(min(filter(None, ends)), self.started_at)

    def event_data(self) -> dict[str, Any]:
        """Return the fields of the instance's events, without the flag, because events are widely shared."""
        return super().event_data() | {
            "name": self.seat.name,
            "template": self.seat.template_name,
            "team": self.seat.team,
            "phase": self.state,
            "endpoint": self.endpoint,
            "endpoints": self.endpoints,
            "started_at": self.started_at,
            "expires_at": self.expires_at,
        }

    @property
    def is_over(self) -> bool:
        """Return whether the instance has ended, or is past its expiry and about to be ended."""
        return not self.live or bool(self.expires_at and self.expires_at <= timezone.now())

    @property
    def is_transitional(self) -> bool:
        return super().is_transitional or (self.live and self.restarting)

    @property
    def idle_s(self) -> float:
        """Return infinity, because an instance ends when its time is up, whether it is used or not."""
        return math.inf

    @property
    def disk_limit_bytes(self) -> int:
        return sizes.get_pod_limits(self.template_id).disk_mib * 2**20

    @property
    def ttl(self) -> float:
        return self.ttl_override or self.definition.ttl

    @property
    def flag(self) -> str:
        return crypto.unseal(self.sealed_flag, self.pk)

    @property
    def endpoints(self) -> dict[str, str]:
        """Return each port's URL or host:port by name, in the template's order, or {} unless it runs."""
        if self.state not in STARTED_STATES:
            return {}
        tcp_host = settings.TCP_HOST or self.node_address
        known = self.urls | {name: host_and_port(tcp_host, port) for name, port in self.public_ports.items()}
        return {port.name: known[port.name] for port in self.definition.ports}

    @property
    def endpoint(self) -> str | None:
        return next(iter(self.endpoints.values()), None)

    @property
    def team_counter(self) -> str:
        """Return the name of the counter of the team's live instances in the project."""
        return f"instances/{self.project_id}/{self.seat.team}"

    @property
    def template_counter(self) -> str:
        """Return the name of the counter of the challenge's live instances, in all versions and projects."""
        return f"instances/{self.organization_id}/{self.seat.template_name}"


class OldFlag(models.Model):
    """The flag of an instance that retention has deleted, kept so that the flag can still be checked."""

    flag_digest = models.CharField(primary_key=True, max_length=64, db_collation="C")
    seat = models.ForeignKey(Seat, models.PROTECT, related_name="+", db_index=False)

    def __str__(self) -> str:
        return self.flag_digest


def instances() -> models.QuerySet[Instance]:
    """Return all instances, joined with their project, seat and template, which most callers read."""
    return Instance.objects.select_related("project", "seat", "template")
