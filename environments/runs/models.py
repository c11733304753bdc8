from datetime import datetime, timedelta
from functools import cache
from typing import Any, ClassVar

from django.apps import apps
from django.db import models
from django.db.models import Q
from django.utils import timezone
from django_fsm import FSMField, transition

from environments.controller import guests
from environments.guest.client import Guest
from environments.runs import signals
from environments.runtime.spec import FILE_SERVER, PodRef
from environments.workloads.models import Workload
from kimo.core.db.state_machine import Columns, StateMachine
from kimo.core.scheduling import notifications
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.scheduling.deadlines import due_soon
from projects.models import Organization, Project

DEFAULT_SLOTS = 4
FILES_SERVED_FOR = timedelta(seconds=15)
UNFINISHED_STATES = ("queued", "running")
UNFINISHED = Q(state__in=UNFINISHED_STATES)


class ExecTarget(Workload):
    """A workload in which commands can be run."""

    run_states: ClassVar[tuple[str, ...]]
    """An arrow to any other state cancels the runs that have started."""
    queue_states: ClassVar[tuple[str, ...]]
    """An arrow to any other state cancels those that are queued, too."""
    outlives_guest: ClassVar[bool] = False
    run_slots: Any = DEFAULT_SLOTS

    guest_contact: Any = models.JSONField(null=True)
    guest_wanted_since = models.DateTimeField(null=True)
    """Someone needs a guest, and there is none or it does not answer."""
    guest_problem = models.TextField(blank=True)
    files_wanted_until = models.DateTimeField(null=True)
    """Until when a helper pod is to serve its files, because its own pod cannot."""
    files_contact: Any = models.JSONField(null=True)
    """Where that helper listens, with its pod's generation."""

    class Meta:
        abstract = True

    def without_guest(self) -> Columns:
        return {"guest_contact": None, "guest_wanted_since": None, "guest_problem": ""}

    def unfinished_runs(self) -> models.QuerySet["Run"]:
        return Run.objects.filter(UNFINISHED, target_id=self.pk).order_by("created_at", "id")

    def touch(self) -> None:
        signals.used.send(type(self), target=self)

    def want_guest(self) -> None:
        wanted = {"guest_wanted_since": timezone.now(), "due_at": due_soon()}
        if self.is_up and self.update_if_current(Q(guest_wanted_since=None), **wanted):
            self.enqueue_reconcile()

    def want_file_server(self) -> None:
        """Have a helper pod serve its files, for FILES_SERVED_FOR from now."""
        now, until = timezone.now(), self.files_wanted_until
        is_fresh = until and until - now > FILES_SERVED_FOR / 2
        if not is_fresh and self.update_if_current(
            files_wanted_until=now + FILES_SERVED_FOR, due_at=due_soon()
        ):
            self.enqueue_reconcile()

    @property
    def file_server(self) -> Guest | None:
        """The helper pod that serves its files, if one is known to run."""
        contact = self.files_contact
        return (
            guests.reach(PodRef(self.owner, FILE_SERVER, contact["generation"]), contact) if contact else None
        )

    @property
    def is_file_server_wanted(self) -> bool:
        return self.files_wanted_until is not None and self.files_wanted_until > timezone.now()

    @property
    def may_use_file_server(self) -> bool:
        """Whether its files are stored, and a helper pod may change them now."""
        return False

    @property
    def guest(self) -> Guest | None:
        return guests.reach(self.ref, self.guest_contact) if self.guest_contact else None

    @property
    def is_up(self) -> bool:
        """Whether its pod takes commands now."""
        return self.state in self.run_states

    @property
    def takes_runs(self) -> bool:
        return self.state in self.queue_states

    @property
    def run_variables(self) -> dict[str, str]:
        """For each run, besides those of the pod."""
        return {}

    @property
    def room_bytes(self) -> int | None:
        """What its workspace can hold, if that has a limit."""
        return None

    @property
    def idle_s(self) -> float:
        """How long it stays up after it was last used."""
        raise NotImplementedError


class Run(StateMachine):
    class State(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        TIMED_OUT = "timed_out"
        CANCELLED = "cancelled"

    id_prefix = "run"
    kind = "run"
    transitional_states = UNFINISHED_STATES

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="+", db_index=False)
    project = models.ForeignKey(Project, models.PROTECT, related_name="+", db_index=False)
    target_kind = models.CharField(max_length=32, db_column="workplace_kind")
    target_id = models.CharField(max_length=32, db_collation="C", db_column="workplace_id")
    argv = models.JSONField()
    cwd = models.TextField("folder", blank=True)
    timeout_ms = models.BigIntegerField()
    sealed_input = models.TextField(blank=True)
    """Its variables and stdin (None if that stays open), until the guest is known to have them."""

    state = FSMField(choices=State, default=State.QUEUED, editable=False)
    detail = models.TextField(blank=True)
    slot = models.PositiveSmallIntegerField(null=True)
    boot = models.CharField(max_length=32, blank=True)
    """Of the one guest that may start it."""
    exit_code = models.IntegerField(null=True)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    unheard_since = models.DateTimeField(null=True)
    """Since when each question about it has failed."""
    due_at = models.DateTimeField(null=True, default=due_soon)
    """Once it has ended, this says that its processes have yet to be killed."""

    # See `output`.
    stdout_head, stderr_head = models.BinaryField(default=bytes), models.BinaryField(default=bytes)
    stdout_tail, stderr_tail = models.BinaryField(default=bytes), models.BinaryField(default=bytes)
    stdout_bytes, stderr_bytes = models.IntegerField(default=0), models.IntegerField(default=0)
    output_capped = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["target_id", "slot"], condition=Q(state="running"), name="run_slot"
            )
        ]
        indexes = [
            models.Index(fields=["-created_at", "-id"], name="run_list"),
            models.Index(fields=["organization", "-created_at", "-id"], name="run_by_org"),
            models.Index(fields=["target_id", "-created_at", "-id"], name="run_by_workplace"),
            models.Index(fields=["target_id", "created_at"], condition=UNFINISHED, name="run_queue"),
            models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="run_due"),
        ]

    def __str__(self) -> str:
        return self.pk

    @transition(state, source=State.QUEUED, target=State.RUNNING)
    def start(self, slot: int, boot: str) -> Columns:
        return {"slot": slot, "boot": boot, "started_at": timezone.now(), "due_at": due_soon()}

    @transition(state, source=State.RUNNING, target=State.SUCCEEDED)
    def succeed(self, **outcome: Any) -> Columns:
        return self._ended(outcome)

    @transition(state, source=State.RUNNING, target=State.FAILED)
    def fail(self, **outcome: Any) -> Columns:
        return self._ended(outcome)

    @transition(state, source=State.RUNNING, target=State.TIMED_OUT)
    def time_out(self, **outcome: Any) -> Columns:
        return self._ended(outcome)

    @transition(state, source=list(UNFINISHED_STATES), target=State.CANCELLED)
    def cancel(self, **outcome: Any) -> Columns:
        return self._ended({"due_at": due_soon() if self.boot else None, **outcome})

    def _ended(self, outcome: Columns) -> Columns:
        return {"ended_at": timezone.now(), "sealed_input": "", "due_at": None, **outcome}

    def add_output(self, unchanged: Q, columns: Columns) -> bool:
        """As `amend` does, but without waking those who wait only for its end."""
        if won := bool(Run.objects.filter(self.precondition(), unchanged, pk=self.pk).update(**columns)):
            vars(self).update(columns)
            notifications.publish_change(self.output_subject)
        return won

    def on_transition(self) -> None:
        if not self.is_transitional:
            notifications.publish_change(self.output_subject)

    def event_data(self) -> dict[str, Any]:
        """Not the command, which may hold a secret."""
        owners = {"organization": self.organization_id, "project": self.project_id}
        return owners | {
            self.target_kind: self.target_id,
            "exit_code": self.exit_code,
            "detail": self.detail,
        }

    def enqueue_reconcile(self) -> None:
        enqueue_reconcile(self.kind, self.pk)

    def target_queryset(self) -> models.QuerySet[ExecTarget]:
        """Its own, alone."""
        return exec_target_models()[self.target_kind]._default_manager.filter(pk=self.target_id)

    @property
    def output_subject(self) -> str:
        """What is announced when it has more output, or has ended."""
        return f"{self.pk}/output"

    @property
    def command(self) -> str | list[str]:
        return self.argv[2] if len(self.argv) == 3 and self.argv[:2] == ["sh", "-c"] else self.argv

    @property
    def deadline(self) -> datetime | None:
        return self.started_at and self.started_at + timedelta(milliseconds=self.timeout_ms)


@cache
def exec_target_models() -> dict[str, type[ExecTarget]]:
    return {model.kind: model for model in apps.get_models() if issubclass(model, ExecTarget)}


def without_output(runs: models.QuerySet[Run]) -> models.QuerySet[Run]:
    return runs.defer("stdout_head", "stderr_head", "stdout_tail", "stderr_tail", "sealed_input")
