from typing import Any, NamedTuple

from django.db import models
from django.db.models import Q
from django.utils import timezone
from django_fsm import FSMField, transition

from billing.metered import Rate
from environments.catalog.definition import Definition
from environments.catalog.models import Template
from environments.runs.models import ExecTarget
from environments.runtime.pod import Pod
from environments.workloads import addresses
from environments.workloads.models import SecretVariables, route_to
from kimo.core.db.state_machine import Columns, StateMachine
from kimo.core.scheduling.deadlines import due_soon

DEFAULT_TTL_S = 900.0
DEFAULT_SNAPSHOT_KEEP = 7
KEPT_VERSIONS = 10
PUBLICATION = "publication"
UNKNOWN_FILES = "unknown"
LIVE = ~Q(state="deleted")


class Version(NamedTuple):
    """What an environment has been given to run."""

    template_id: str
    snapshot_id: str
    """The files that were published to it. Empty means those of the template."""


class Environment(SecretVariables, ExecTarget):
    class State(models.TextChoices):
        STARTING = "starting"
        ACTIVE = "active"
        SUSPENDED = "suspended"
        FAILED = "failed"
        DELETED = "deleted"

    id_prefix = "env"
    kind = "environment"
    transitional_states = (State.STARTING,)
    live_states = (State.ACTIVE, State.STARTING, State.SUSPENDED, State.FAILED)
    pod_states = queue_states = (State.STARTING, State.ACTIVE)
    run_states = billed_states = (State.ACTIVE,)
    outlives_guest = True

    name = models.CharField(max_length=100)
    host = models.CharField(max_length=63)
    public = models.BooleanField(default=False)
    env = models.JSONField(default=dict)
    agent_ttl_s = models.FloatField(default=DEFAULT_TTL_S)
    app_ttl_s = models.FloatField(default=DEFAULT_TTL_S)

    snapshot_id = models.CharField(max_length=32, blank=True, default="", db_default="")
    """What its workspace began as, if not as its template's."""
    snapshot_every_s = models.FloatField(null=True)
    snapshot_keep = models.PositiveSmallIntegerField(
        default=DEFAULT_SNAPSHOT_KEEP, db_default=DEFAULT_SNAPSHOT_KEEP
    )
    next_snapshot_at = models.DateTimeField(null=True)

    state = FSMField(choices=State, default=State.STARTING, editable=False)
    started_template = models.ForeignKey(Template, models.PROTECT, related_name="+")
    """The version that it runs, and whose files it has. It gets `template` at its next start."""
    delivered_snapshot_id = models.CharField(max_length=32, blank=True, default="", db_default="")
    """The files that were last published to it, unless a template's have been delivered since.

    It is UNKNOWN_FILES after it has been given another workload's snapshot, or if a restore from a backup
    has found that it was updated since that was made.
    """
    manifest_id = models.CharField(max_length=32, blank=True, default="", db_default="")
    """The Manifest of its files. Empty means that those of `started_template` were the last delivered."""
    sealed_good_variables = models.TextField(blank=True, default="", db_default="")
    """Its `env` and `secret_env` from before the deploys that have changed them and not become ready yet."""
    good_versions = models.JSONField(default=list, db_default=[])
    """The latest Versions with which it has become ready, oldest first."""
    busy: Any = models.JSONField(null=True)
    """While it is awake past its timers: since when, and the last sample of its CPU time."""
    recovering = models.BooleanField(default=False)
    """Nobody asked for this start, so it earns no time on the timers."""

    revision = models.PositiveIntegerField(default=0)
    """Of the workspace that is in use. 0 before it is made, and after it is removed."""
    last_revision = models.PositiveIntegerField(default=1)
    pruned_revision = models.PositiveIntegerField(default=1)
    """Up to here, no revision but the one in use is left on the volume."""
    last_update = models.ForeignKey("Update", models.PROTECT, null=True, related_name="+")
    publication = models.ForeignKey("Update", models.PROTECT, null=True, related_name="+")
    """The latest update that was a publish."""

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["host"], condition=LIVE, name="environment_host"),
            models.UniqueConstraint(
                "project", models.functions.Upper("name"), condition=LIVE, name="environment_name"
            ),
        ]
        # Partial or led by the state, so that deleted rows cost nothing however many there are.
        indexes = [
            models.Index(fields=["-created_at", "-id"], condition=LIVE, name="environment_list"),
            models.Index(
                fields=["organization", "-created_at", "-id"], condition=LIVE, name="environment_by_org"
            ),
            models.Index(
                fields=["project", "-created_at", "-id"], condition=LIVE, name="environment_by_project"
            ),
            models.Index(fields=["state", "-created_at", "-id"], name="environment_by_state"),
            models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="environment_due"),
            models.Index(
                fields=["next_snapshot_at"],
                condition=Q(next_snapshot_at__isnull=False),
                name="environment_schedule",
            ),
            models.Index(fields=["pod_ip"], condition=Q(state="active"), name="environment_address"),
        ]

    def __str__(self) -> str:
        return self.name

    @transition(state, source=State.SUSPENDED, target=State.STARTING)
    def wake(self) -> Columns:
        return self.next_generation()

    @transition(state, source=State.STARTING, target=State.ACTIVE)
    def activate(self, pod: Pod) -> Columns:
        earlier = [each for each in self.good_versions if Version(*each) != self.version]
        good = {"good_versions": [*earlier, self.version][-KEPT_VERSIONS:], "sealed_good_variables": ""}
        return {**route_to(pod), "last_logs": "", **good}

    @transition(state, source=State.STARTING, target=State.FAILED)
    def fail(self, last_logs: str = "") -> Columns:
        return {**self._unrouted(), "last_logs": last_logs}

    @transition(state, source=[State.STARTING, State.ACTIVE], target=State.SUSPENDED)
    def suspend(self) -> Columns:
        return self._unrouted()

    @transition(state, source=State.ACTIVE, target=State.STARTING)
    def restart(self) -> Columns:
        return self.next_generation()

    @transition(state, source=State.ACTIVE, target=State.STARTING)
    def recover(self, last_logs: str) -> Columns:
        return {**self.next_generation(), "recovering": True, "last_logs": last_logs}

    @transition(state, source=State.FAILED, target=State.STARTING)
    def retry(self) -> Columns:
        return self.next_generation()

    @transition(
        state, source=[State.STARTING, State.ACTIVE, State.SUSPENDED, State.FAILED], target=State.DELETED
    )
    def remove(self) -> Columns:
        # A seed may be under way, so there may be something to remove.
        forgotten = {"sealed_secret_env": "", "sealed_good_variables": "", "next_snapshot_at": None}
        return {**self._unrouted(), **forgotten, "revision": max(self.revision, 1)}

    def next_generation(self) -> Columns:
        """Return the columns that have its pod replaced."""
        return {**self._unrouted(), "generation": self.generation + 1, "recovering": False, "last_logs": ""}

    def _unrouted(self) -> Columns:
        return {**route_to(None), **self.without_guest(), "busy": None, "due_at": due_soon()}

    def precondition(self) -> Q:
        return super().precondition() & Q(last_update=self.last_update_id)

    def event_data(self) -> dict[str, Any]:
        template = Template.objects.filter(pk=self.started_template_id).values_list("name", flat=True)
        about = {"name": self.name, "status": self.state, "template": template.get()}
        return super().event_data() | about | {"url": self.url}

    def rate(self) -> Rate:
        return self.compute_rate(self.definition.tier)

    def ttl_s(self, activity: str) -> float:
        return {"agent": self.agent_ttl_s, "app": self.app_ttl_s}[activity]

    @property
    def idle_s(self) -> float:
        return self.agent_ttl_s

    @property
    def is_transitional(self) -> bool:
        return super().is_transitional or bool(self.last_update and self.last_update.is_transitional)

    @property
    def definition(self) -> Definition:
        return self.started_template.definition

    @property
    def running_template_id(self) -> str:
        return self.started_template_id

    @property
    def url(self) -> str:
        return addresses.url(self.host)

    @property
    def version(self) -> Version:
        return Version(self.started_template_id, self.delivered_snapshot_id)

    @property
    def receiving(self) -> "Update | None":
        """The update that is working on its files, if one is."""
        update = self.last_update
        return update if update and update.state == Update.State.COPYING else None

    @property
    def is_held_for_update(self) -> bool:
        """Whether nothing may run in its workspace or write to it now, because that is being replaced."""
        if update := self.receiving:
            return update.step != Update.Step.STAGE or update.cause == Update.Cause.TEMPLATE
        return self.state == self.State.STARTING and self.template_id != self.started_template_id

    @property
    def may_use_file_server(self) -> bool:
        return self.state != self.State.DELETED and self.revision > 0 and not self.is_held_for_update


class Update(StateMachine):
    """One change of an environment's files, which makes a new revision of its workspace."""

    class State(models.TextChoices):
        COPYING = "copying"
        STARTING = "starting"
        DONE = "done"
        FAILED = "failed"

    class Cause(models.TextChoices):
        TEMPLATE = "template"
        DEPLOY = "deploy"
        ROLLBACK = "rollback"
        PUBLISH = "publish"
        RESTORE = "restore"

    class Step(models.TextChoices):
        """How far the copying has come."""

        STAGE = "stage", "the new files are being sent, while the app goes on"
        STOP = "stop", "the app is stopping, and its files are saved if need be"
        APPLY = "apply", "the new revision is being made"

    id_prefix = "upd"
    transitional_states = (State.COPYING, State.STARTING)

    state = FSMField(choices=State, default=State.COPYING, editable=False)
    cause = models.CharField(max_length=16, choices=Cause, db_default="publish")
    step = models.CharField(max_length=8, choices=Step, default=Step.STAGE, db_default="stage")
    target = models.ForeignKey(Environment, models.PROTECT, related_name="updates")
    source = models.ForeignKey(Environment, models.PROTECT, null=True, related_name="+")
    """Of a publish."""
    template = models.ForeignKey(Template, models.PROTECT, null=True, related_name="+")
    """The version that the environment runs afterwards. None leaves that as it is."""
    snapshot_id = models.CharField(max_length=32, blank=True, default="", db_default="")
    """The new files. Empty means those of `template`."""
    replace = models.BooleanField(default=False, db_default=False)
    sealed_variables = models.TextField(blank=True, default="", db_default="")
    """The `env` and `secret_env` that the environment is to have added."""
    revision = models.PositiveIntegerField()

    undo_snapshot_id = models.CharField(max_length=32, blank=True, default="", db_default="")
    conflicts = models.JSONField(default=list, db_default=[])
    """The first of the paths at which the environment's own file was kept, percent-encoded."""
    conflict_count = models.PositiveIntegerField(default=0, db_default=0)
    last_logs = models.TextField(blank=True, default="", db_default="")
    """The output of a version that did not become ready."""

    class Meta:
        db_table = "workspaces_publication"

    @transition(state, source=State.COPYING, target=State.STARTING)
    def start(self, **outcome: Any) -> Columns:
        return {**outcome, "sealed_variables": ""}

    @transition(state, source=[State.COPYING, State.STARTING], target=State.DONE)
    def finish(self, **outcome: Any) -> Columns:
        return {**outcome, "sealed_variables": ""}

    @transition(state, source=[State.COPYING, State.STARTING], target=State.FAILED)
    def fail(self, last_logs: str = "") -> Columns:
        return {"sealed_variables": "", "last_logs": last_logs}

    def precondition(self) -> Q:
        return super().precondition() & Q(step=self.step)

    def event_data(self) -> dict[str, Any]:
        owners = {"organization": self.target.organization_id, "project": self.target.project_id}
        about = {"cause": self.cause, "conflict_count": self.conflict_count}
        return owners | about | {"source": self.source_id, "target": self.target_id}

    @property
    def change_kind(self) -> str:
        return PUBLICATION if self.cause == self.Cause.PUBLISH else super().change_kind

    @classmethod
    def event_types(cls) -> list[str]:
        states = (cls.State.COPYING, cls.State.DONE, cls.State.FAILED)
        return [*super().event_types(), *(f"{PUBLICATION}.{state}" for state in states)]

    @property
    def starts_app(self) -> bool:
        """Whether it wakes the environment, and is done only once that is ready."""
        return self.cause in (self.Cause.DEPLOY, self.Cause.ROLLBACK)

    @property
    def is_delivery(self) -> bool:
        """Whether later updates are compared with its files, which is wrong for those that hold data too."""
        return self.cause != self.Cause.RESTORE


class Manifest(models.Model):
    """A copy of the record of what an update has delivered. It has that update's id.

    Snapshots name it, so that a workspace which is restored can still tell its own files from the others.
    """

    id = models.CharField(primary_key=True, max_length=32)
    content = models.BinaryField()
    """The JSON of `guest.program.revisions`, compressed with zlib."""
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.pk


def environments() -> models.QuerySet[Environment]:
    """With the rows that nearly every caller goes on to read."""
    return Environment.objects.select_related("project", "last_update")
