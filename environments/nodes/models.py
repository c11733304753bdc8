from datetime import datetime
from typing import Any

from django.db import models
from django.db.models import Q
from django.utils import timezone
from django_fsm import FSMField, transition

from environments.controller.registry import NODE
from kimo.core.db.schema import due_index
from kimo.core.db.state_machine import Columns, StateMachine
from kimo.core.errors import InvalidTransition
from kimo.core.scheduling.deadlines import due_soon

LIVE = ~Q(state="retired")


class Node(StateMachine):
    class State(models.TextChoices):
        PROVISIONING = "provisioning"
        READY = "ready"
        CORDONED = "cordoned"
        DRAINING = "draining"
        UNHEALTHY = "unhealthy"
        MAINTENANCE = "maintenance"
        RETIRED = "retired"

    id_prefix = "nod"
    kind = NODE
    transitional_states = (State.PROVISIONING, State.DRAINING)
    extra_events = ("meter_silent", "meter_heard")
    serving_states = (State.READY, State.CORDONED, State.DRAINING)

    name = models.TextField(db_index=True)
    state = FSMField(choices=State, default=State.PROVISIONING, editable=False)
    due_at = models.DateTimeField(null=True, default=due_soon)

    # What the runtime last reported.
    uid = models.TextField()
    cpu = models.FloatField("CPU")
    memory_mib = models.BigIntegerField("memory (MiB)")
    problem = models.TextField(blank=True)
    problem_since = models.DateTimeField(null=True)

    meter_heard_at = models.DateTimeField(null=True)
    meter_is_silent = models.BooleanField(default=False)
    meter_problem = models.TextField(blank=True, default="", db_default="")
    """Why its meter cannot list its pods, as the meter last reported. Empty once it can."""

    # What operators have asked for. It is kept while the node is unhealthy.
    closed = models.BooleanField(default=False)
    is_applied = models.BooleanField(default=True)
    """Whether the runtime has been told of `closed`. After that, Kimo adopts a change made from outside."""
    notice_until = models.DateTimeField(null=True)
    deadline = models.DateTimeField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["name"], condition=LIVE, name="node_name")]
        indexes = [due_index("node_due")]

    def __str__(self) -> str:
        return self.name

    @transition(state, source=[State.PROVISIONING, State.UNHEALTHY], target=State.READY)
    def mark_ready(self) -> None: ...

    @transition(state, source=State.READY, target=State.CORDONED)
    def cordon(self) -> Columns:
        return self.request_columns(closed=True)

    @transition(state, source=[State.CORDONED, State.DRAINING, State.MAINTENANCE], target=State.READY)
    def uncordon(self) -> Columns:
        return self.request_columns(closed=False)

    @transition(state, source=[State.READY, State.CORDONED], target=State.DRAINING)
    def drain(self, notice_until: datetime, deadline: datetime) -> Columns:
        return self.request_columns(closed=True, notice_until=notice_until, deadline=deadline)

    @transition(state, source=list(serving_states), target=State.UNHEALTHY)
    def mark_unhealthy(self) -> None: ...

    @transition(state, source=State.UNHEALTHY, target=State.CORDONED)
    def recover_cordoned(self) -> None: ...

    @transition(state, source=[State.DRAINING, State.UNHEALTHY], target=State.MAINTENANCE)
    def enter_maintenance(self) -> Columns:
        return {"notice_until": None, "deadline": None}

    @transition(state, source=[State.PROVISIONING, State.UNHEALTHY, State.MAINTENANCE], target=State.RETIRED)
    def retire(self) -> Columns:
        return self.request_columns(closed=True)

    @transition(state, source=State.RETIRED, target=State.PROVISIONING)
    def readmit(self) -> Columns:
        return self.request_columns(closed=False)

    def request_columns(self, *, closed: bool, **drain: datetime) -> Columns:
        """Return the columns that request a closed or open node, with the `drain` times or with no drain."""
        defaults = {"notice_until": None, "deadline": None, "is_applied": False, "due_at": due_soon()}
        return {**defaults, "closed": closed, **drain}

    def precondition(self) -> Q:
        unchanged = Q(changed_at=self.changed_at, closed=self.closed, deadline=self.deadline)
        return super().precondition() & unchanged

    def event_data(self) -> dict[str, Any]:
        return {"organization": None, "name": self.name, "deadline": self.deadline}

    @property
    def is_past_deadline(self) -> bool:
        return self.deadline is not None and self.deadline <= timezone.now()


def find(name: str) -> Node | None:
    """Return the newest node with this name, which may be retired, or None."""
    return Node.objects.filter(name=name).order_by("-created_at").first() if name else None


def find_draining(name: str) -> Node | None:
    """Return the node with this name if it has a drain deadline, or None."""
    return Node.objects.filter(name=name, deadline__isnull=False).first() if name else None


def is_closed(name: str) -> bool:
    """Return whether the node takes no new pods. An unknown or still provisioning node counts as open."""
    node = find(name)
    return node is not None and node.state not in (Node.State.PROVISIONING, Node.State.READY)


def open_nodes() -> models.QuerySet[Node]:
    return Node.objects.filter(state=Node.State.READY)


def check_can_restart(kind: str) -> None:
    """Raise InvalidTransition if Kimo knows of nodes, and none is open to take a workload's new pod."""
    if not open_nodes().exists() and Node.objects.exists():
        raise InvalidTransition(
            f"Cannot restart this {kind}: no node is open to take it, so it would stay down. Staff can "
            "uncordon or readmit a node on the console's Nodes page, or add one. Then restart it."
        )


def explain_shortage(cpu: float, memory_mib: int) -> str:
    """Return why no open node could fit this CPU and memory even if it were empty, or "" if one could."""
    if open_nodes().filter(cpu__gte=cpu, memory_mib__gte=memory_mib).exists() or not Node.objects.exists():
        return ""
    if open_nodes().exists():
        return f"No node is large enough for {cpu:g} CPU and {memory_mib} MiB. Choose a smaller tier"
    return "No node takes new work now. Try again later"
