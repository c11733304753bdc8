from datetime import datetime, timedelta
from functools import cache
from typing import Any, ClassVar

from django.apps import apps
from django.db import models, transaction
from django.db.models import F, Q
from django.db.models.functions import Greatest
from django.utils import timezone
from django_fsm import FSMField, transition

from environments.controller import guests
from environments.guest.client import Guest
from environments.runs import signals
from environments.runs.file_servers import FileServerOwner
from environments.workloads.models import Workload
from kimo.core.db.schema import due_index, id_field, newest_first_index
from kimo.core.db.state_machine import Columns, StateMachine
from kimo.core.scheduling import notifications
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.scheduling.deadlines import due_soon
from projects.models import InProject, Project

DEFAULT_SLOTS = 4
UNFINISHED_STATES = ("queued", "running")
UNFINISHED = Q(state__in=UNFINISHED_STATES)


class ExecTarget(Workload, FileServerOwner):
    """A workload in which commands can be run."""

    run_states: ClassVar[tuple[str, ...]]
    """The states in which runs can run. A transition to any other cancels the running runs."""
    queue_states: ClassVar[tuple[str, ...]]
    """The states in which runs can be queued. A transition to any other cancels the queued runs too."""
    outlives_guest: ClassVar[bool] = False
    """Whether a guest that dies is replaced, rather than ending the workload."""
    run_slots: Any = DEFAULT_SLOTS

    guest_contact: Any = models.JSONField(null=True)
    """The host, port and boot id of the guest."""
    guest_wanted_since = models.DateTimeField(null=True)
    """When a guest was requested, because there was none or it did not answer."""
    guest_problem = models.TextField(blank=True)
    workspace_bytes = models.BigIntegerField(null=True)
    """The disk that its workspace took when it was last measured."""

    class Meta:
        abstract = True

    def cleared_guest_columns(self) -> Columns:
        """Return the column values that forget the guest, any request for one, and any failure."""
        return {"guest_contact": None, "guest_wanted_since": None, "guest_problem": ""}

    def unfinished_runs(self) -> models.QuerySet["Run"]:
        return Run.objects.filter(UNFINISHED, target_id=self.pk).order_by("created_at", "id")

    def touch(self) -> None:
        """Mark the workload as just used, which puts off its idle timeout."""
        signals.target_used.send(type(self), target=self)

    def request_guest(self) -> None:
        """Ask the reconciler to start or check the guest, if the pod is up and no request is pending."""
        columns = {"guest_wanted_since": timezone.now(), "due_at": due_soon()}
        if self.is_up and self.update_if_current(Q(guest_wanted_since=None), **columns):
            self.enqueue_reconcile()

    @property
    def guest(self) -> Guest | None:
        return guests.get_client(self.ref, self.guest_contact) if self.guest_contact else None

    @property
    def is_up(self) -> bool:
        """Whether the workload's pod can run commands now."""
        return self.state in self.run_states

    @property
    def accepts_runs(self) -> bool:
        return self.state in self.queue_states

    @property
    def run_variables(self) -> dict[str, str]:
        """The environment variables that each run gets, besides those of the pod."""
        return {}

    @property
    def disk_limit_bytes(self) -> int | None:
        """The size of the workspace's disk, or None if it has no limit."""
        return None

    @property
    def idle_s(self) -> float:
        """How many seconds the workload stays up after it was last used."""
        raise NotImplementedError


class Run(InProject, StateMachine):
    class State(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        TIMED_OUT = "timed_out"
        CANCELLED = "cancelled"

    id_prefix = "run"
    ownership_column = "target_id"
    kind = "run"
    transitional_states = UNFINISHED_STATES

    target_kind = models.CharField(max_length=32, db_column="workplace_kind")
    target_id = id_field(db_column="workplace_id")
    argv = models.JSONField()
    """Empty for a run of code."""
    code = models.TextField(blank=True, default="", db_default="")
    context = models.CharField(max_length=64, blank=True, default="", db_default="")
    """The name of the context that the code runs in. Empty for a command."""
    language = models.CharField(max_length=32, blank=True, default="", db_default="")
    """Empty if the run leaves it to its context."""
    cwd = models.TextField("folder", blank=True)
    timeout_ms = models.BigIntegerField()
    sealed_input = models.TextField(blank=True)
    """The encrypted variables and stdin (None if it stays open). Erased once the guest has them."""

    state = FSMField(choices=State, default=State.QUEUED, editable=False)
    detail = models.TextField(blank=True)
    slot = models.PositiveSmallIntegerField(null=True)
    boot = models.CharField(max_length=32, blank=True)
    """The boot id of the one guest that may start the command."""
    exit_code = models.IntegerField(null=True)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    unheard_since = models.DateTimeField(null=True)
    """Since when every attempt to read the run's output from the guest, or to store it, has failed."""
    due_at = models.DateTimeField(null=True, default=due_soon)
    """On a run that has ended, a value means that its processes have yet to be killed."""

    # The module `output` explains how these hold the two streams.
    stdout_head, stderr_head = models.BinaryField(default=bytes), models.BinaryField(default=bytes)
    stdout_tail, stderr_tail = models.BinaryField(default=bytes), models.BinaryField(default=bytes)
    stdout_bytes, stderr_bytes = models.IntegerField(default=0), models.IntegerField(default=0)
    output_capped = models.BooleanField(default=False)

    # Only a run of code has these. Its results are a third stream, with a line of JSON for each.
    results_head = models.BinaryField(default=bytes, db_default=b"")
    results_tail = models.BinaryField(default=bytes, db_default=b"")
    results_bytes = models.IntegerField(default=0, db_default=0)
    frames_bytes = models.IntegerField(default=0, db_default=0)
    """How much of its process's standard output, which carries stdout and the results, has been stored."""
    execution_count = models.IntegerField(null=True)
    exception: Any = models.JSONField(null=True)
    """The name, value and traceback of the exception that ended the code."""

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["target_id", "slot"], condition=Q(state="running"), name="run_slot"
            )
        ]
        indexes = [
            newest_first_index(name="run_list"),
            newest_first_index("organization", name="run_by_org"),
            newest_first_index("target_id", name="run_by_workplace"),
            models.Index(fields=["target_id", "created_at"], condition=UNFINISHED, name="run_queue"),
            due_index("run_due"),
        ]

    @transition(state, source=State.QUEUED, target=State.RUNNING)
    def start(self, slot: int, boot: str) -> Columns:
        return {"slot": slot, "boot": boot, "started_at": timezone.now(), "due_at": due_soon()}

    @transition(state, source=State.RUNNING, target=State.SUCCEEDED)
    def succeed(self, **outcome: Any) -> Columns:
        return self._final_columns(outcome)

    @transition(state, source=State.RUNNING, target=State.FAILED)
    def fail(self, **outcome: Any) -> Columns:
        return self._final_columns(outcome)

    @transition(state, source=State.RUNNING, target=State.TIMED_OUT)
    def time_out(self, **outcome: Any) -> Columns:
        return self._final_columns(outcome)

    @transition(state, source=list(UNFINISHED_STATES), target=State.CANCELLED)
    def cancel(self, **outcome: Any) -> Columns:
        return self._final_columns({"due_at": due_soon() if self.boot else None, **outcome})

    def _final_columns(self, outcome: Columns) -> Columns:
        return {"ended_at": timezone.now(), "sealed_input": "", "due_at": None, **outcome}

    def add_output(self, unchanged: Q, columns: Columns) -> bool:
        """Write the columns if the state and `unchanged` still hold, and return whether they did.

        Only those who follow the output are notified, not those who wait for the run's end.
        """
        if is_updated := bool(
            Run.objects.filter(self.precondition(), unchanged, pk=self.pk).update(**columns)
        ):
            vars(self).update(columns)
            notifications.publish_change(self.output_subject)
        return is_updated

    def on_transition(self) -> None:
        if not self.is_transitional:
            notifications.publish_change(self.output_subject)
            if size_bytes := self.stdout_bytes + self.stderr_bytes + self.results_bytes:
                # After the commit, so that the runs of a project do not wait for each other.
                transaction.on_commit(lambda: RunOutputTotal.add(self.project_id, size_bytes), robust=True)

    def event_data(self) -> dict[str, Any]:
        """Return the fields of the run's events. The command is left out, since it may hold a secret."""
        owners = {"organization": self.organization_id, "project": self.project_id}
        result = {"exit_code": self.exit_code, "detail": self.detail}
        return {**owners, self.target_kind: self.target_id, **result}

    def enqueue_reconcile(self) -> None:
        enqueue_reconcile(self.kind, self.pk)

    def target_queryset(self) -> models.QuerySet[ExecTarget]:
        """Return a queryset of just the run's workload."""
        return exec_target_models()[self.target_kind]._default_manager.filter(pk=self.target_id)

    @property
    def output_subject(self) -> str:
        """The notification subject that is published when the run has more output, or has ended."""
        return f"{self.pk}/output"

    @property
    def command(self) -> str | list[str]:
        """The script of an `sh -c` command, or else the list of arguments."""
        return self.argv[2] if len(self.argv) == 3 and self.argv[:2] == ["sh", "-c"] else self.argv

    @property
    def deadline(self) -> datetime | None:
        return self.started_at and self.started_at + timedelta(milliseconds=self.timeout_ms)


class RunOutputTotal(models.Model):
    """The size of the output of a project's finished runs, which are too many to add up for each start."""

    project = models.OneToOneField(Project, models.PROTECT, primary_key=True, related_name="+")
    size_bytes = models.BigIntegerField()

    def __str__(self) -> str:
        return f"Run output of {self.project_id}"

    @classmethod
    def add(cls, project_id: str, size_bytes: int) -> None:
        """Add to the project's total, or with a negative size subtract from it, down to zero."""
        total = cls.objects.filter(pk=project_id)
        while not total.update(size_bytes=Greatest(F("size_bytes") + size_bytes, 0)):
            cls.objects.get_or_create(project_id=project_id, defaults={"size_bytes": 0})


@cache
def exec_target_models() -> dict[str, type[ExecTarget]]:
    return {model.kind: model for model in apps.get_models() if issubclass(model, ExecTarget)}


def without_output(runs: models.QuerySet[Run]) -> models.QuerySet[Run]:
    """Return the queryset with its large columns, the output and the input, deferred."""
    streams = (f"{name}_{part}" for name in ("stdout", "stderr", "results") for part in ("head", "tail"))
    return runs.defer(*streams, "exception", "code", "sealed_input")
