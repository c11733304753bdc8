from contextlib import suppress
from typing import Any, NamedTuple

from django.conf import settings
from django.db import models, transaction
from django.db.models import Q
from django.utils import timezone
from django_fsm import FSMField, transition

from billing.metered import Rate
from billing.tiers import get_tier
from environments.catalog.definition import Definition
from environments.catalog.models import Template
from environments.runs.models import ExecTarget
from environments.runtime.pod import Pod
from environments.workloads import addresses
from environments.workloads.models import SecretVariables, route_to
from kimo.core import crypto
from kimo.core.db.schema import due_index, newest_first_index, optional_id_field
from kimo.core.db.state_machine import Columns, StateMachine
from kimo.core.errors import Invalid, InvalidTransition
from kimo.core.models import Resource
from kimo.core.scheduling.deadlines import due_soon
from projects.models import InProject, Ownership

DEFAULT_TTL_S = 900.0
DEFAULT_SNAPSHOT_KEEP = 7
MAX_GOOD_VERSIONS = 10
PUBLICATION = "publication"
UNKNOWN_FILES = "unknown"
LIVE = ~Q(state="deleted")
HAS_PROBLEM = ~Q(problem="")


class Version(NamedTuple):
    """The template and the files that an environment has been given to run."""

    template_id: str
    snapshot_id: str
    """The snapshot that was published to the environment. Empty means the template's files."""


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
    ownership_column = "id"
    extra_events = ("access_changed", "staff_entered")

    name = models.CharField(max_length=100)
    host = models.CharField(max_length=63)
    public = models.BooleanField(default=False)
    ownership = models.OneToOneField(Ownership, models.PROTECT, null=True, related_name="+")
    env = models.JSONField(default=dict)
    agent_ttl_s = models.FloatField(default=DEFAULT_TTL_S)
    app_ttl_s = models.FloatField(default=DEFAULT_TTL_S)

    snapshot_id = optional_id_field()
    """The snapshot that seeds the workspace. Empty means that the template does."""
    snapshot_every_s = models.FloatField(null=True)
    snapshot_keep = models.PositiveSmallIntegerField(
        default=DEFAULT_SNAPSHOT_KEEP, db_default=DEFAULT_SNAPSHOT_KEEP
    )
    next_snapshot_at = models.DateTimeField(null=True)

    state = FSMField(choices=State, default=State.STARTING, editable=False)
    problem = models.TextField(blank=True, default="", db_default="")
    """Why the app last crashed or failed to start. It stays until the app is ready or redeployed."""
    started_template = models.ForeignKey(Template, models.PROTECT, related_name="+")
    """The template version whose command and files are in use. `template` replaces it at the next start."""
    delivered_snapshot_id = optional_id_field()
    """The snapshot last published to the environment, or empty if a template's files were delivered since.

    It is UNKNOWN_FILES after a restore of another workload's snapshot, and if Kimo was restored from a
    backup that is older than the environment's last update.
    """
    manifest_id = optional_id_field()
    """The Manifest of the last delivery. Empty means that the files of `started_template` were the last."""
    sealed_good_variables = models.TextField(blank=True, default="", db_default="")
    """The `env` and `secret_env` to roll back to, while a deploy that changed them has not become ready."""
    sealed_replaced_secrets = models.TextField(blank=True, default="", db_default="")
    """The values that `secret_env` had before it was changed, which an existing pod may still log."""
    secrets_changed_in = models.PositiveIntegerField(default=0, db_default=0)
    """The generation in which `secret_env` was last changed. A pod of a later one has none of those."""
    good_versions = models.JSONField(default=list, db_default=[])
    """The latest Versions with which the environment has become ready, oldest first."""
    busy: Any = models.JSONField(null=True)
    """While awake past its timers: `since` when, `until` the next check, and a sample (`cpu_s`, `at`)."""
    recovering = models.BooleanField(default=False)
    """Whether this start replaces a lost pod. Nobody asked for it, so it does not extend the idle timers."""

    revision = models.PositiveIntegerField(default=0)
    """The workspace revision in use. It is 0 before the workspace is seeded, and after it is removed."""
    has_had_other_user = models.BooleanField(default=False, db_default=False)
    """Whether an app has run as a user other than the default one, who may still own the workspace."""
    workspace_bytes_at_start = models.BigIntegerField(null=True, default=0)
    """Its `workspace_bytes` when it was last started, or None if that was not known."""
    last_revision = models.PositiveIntegerField(default=1)
    pruned_revision = models.PositiveIntegerField(default=1)
    """All revisions up to this number, except the one in use, have been removed from the volume."""
    last_update = models.ForeignKey("Update", models.PROTECT, null=True, related_name="+")
    publication = models.ForeignKey("Update", models.PROTECT, null=True, related_name="+")
    """The latest update that was a publish."""

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["host"], condition=LIVE, name="environment_host"),
            models.UniqueConstraint(
                "project", models.functions.Upper("name"), condition=LIVE, name="environment_name"
            ),
            models.CheckConstraint(condition=Q(public=False) | Q(ownership=None), name="personal_is_private"),
        ]
        # Partial or led by the state, so that deleted rows cost nothing however many there are.
        indexes = [
            newest_first_index(condition=LIVE, name="environment_list"),
            newest_first_index("organization", condition=LIVE, name="environment_by_org"),
            newest_first_index("project", condition=LIVE, name="environment_by_project"),
            newest_first_index("state", name="environment_by_state"),
            newest_first_index("organization", condition=HAS_PROBLEM, name="environment_problem"),
            models.Index(fields=["workspace_bytes"], condition=LIVE, name="environment_by_size"),
            due_index("environment_due"),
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
        return {**self.next_generation(), "workspace_bytes_at_start": self.workspace_bytes}

    @transition(state, source=State.STARTING, target=State.ACTIVE)
    def activate(self, pod: Pod) -> Columns:
        """Route to the ready pod, and record the running version as one to roll back to."""
        earlier = [each for each in self.good_versions if Version(*each) != self.version]
        versions = [*earlier, self.version][-MAX_GOOD_VERSIONS:]
        columns = {**route_to(pod), "last_logs": "", "good_versions": versions, "sealed_good_variables": ""}
        if self.generation > self.secrets_changed_in:
            columns["sealed_replaced_secrets"] = ""
        return columns | {"problem": ""}

    @transition(state, source=State.STARTING, target=State.FAILED)
    def fail(self, last_logs: str = "") -> Columns:
        return {**self._columns_without_pod(), "last_logs": last_logs}

    @transition(state, source=[State.STARTING, State.ACTIVE], target=State.SUSPENDED)
    def suspend(self) -> Columns:
        return self._columns_without_pod()

    @transition(state, source=State.ACTIVE, target=State.STARTING)
    def restart(self) -> Columns:
        return self.next_generation()

    @transition(state, source=State.ACTIVE, target=State.STARTING)
    def recover(self, last_logs: str) -> Columns:
        """Replace a pod that was lost or must leave its node, without extending the idle timers."""
        return {**self.next_generation(), "recovering": True, "last_logs": last_logs}

    @transition(state, source=State.FAILED, target=State.STARTING)
    def retry(self) -> Columns:
        return {**self.next_generation(), "workspace_bytes_at_start": self.workspace_bytes}

    @transition(state, source=list(live_states), target=State.DELETED)
    def remove(self) -> Columns:
        """Delete the environment, and erase its secrets and snapshot schedule."""
        # A seed may be under way, so a revision above 0 has the workspace removed in any case.
        erased = dict.fromkeys(["sealed_secret_env", "sealed_good_variables", "sealed_replaced_secrets"], "")
        columns = {"next_snapshot_at": None, "revision": max(self.revision, 1), "problem": ""}
        return {**self._columns_without_pod(), **erased, **columns}

    def on_transition(self) -> None:
        """Keep the reason for a failure as the `problem`, since the next transition replaces `reason`."""
        if self.state == self.State.FAILED:
            self.update_if_current(problem=self.reason)

    @transaction.atomic
    def stop_and_fail(self, reason: str, actor: str) -> None:
        """Fail a starting or an active environment, unless another writer has changed it."""
        # FAILED can be reached only from STARTING.
        if self.state == self.State.STARTING or self.transition_to(
            Environment.recover, reason=reason, actor=actor, last_logs=""
        ):
            self.transition_to(Environment.fail, reason=reason, actor=actor)

    def next_generation(self) -> Columns:
        """Return the column values that make the reconciler replace the environment's pod."""
        return {
            **self._columns_without_pod(),
            "generation": self.generation + 1,
            "recovering": False,
            "last_logs": "",
        }

    def _columns_without_pod(self) -> Columns:
        """Return the column values that clear the route, guest and CPU sample, and make the row due."""
        return {**route_to(None), **self.cleared_guest_columns(), "busy": None, "due_at": due_soon()}

    def check_not_deleted(self) -> None:
        if self.state == self.State.DELETED:
            raise InvalidTransition("This environment has been deleted.")

    def precondition(self) -> Q:
        return super().precondition() & Q(last_update=self.last_update_id)

    def event_data(self) -> dict[str, Any]:
        template = self.started_template.name
        details = {"name": self.name, "status": self.state, "template": template, "url": self.url}
        return super().event_data() | details

    def get_rate(self) -> Rate:
        return self.compute_rate(self.definition.tier)

    def ttl_s(self, activity: str) -> float:
        return {"agent": self.agent_ttl_s, "app": self.app_ttl_s}[activity]

    @property
    def idle_s(self) -> float:
        return self.agent_ttl_s

    @property
    def disk_limit_bytes(self) -> int | None:
        with suppress(Invalid):  # The operator has removed its tier.
            return get_tier(self.definition.tier).disk_mib * 2**20
        return None

    @property
    def is_transitional(self) -> bool:
        return super().is_transitional or bool(self.last_update and self.last_update.is_transitional)

    @property
    def definition(self) -> Definition:
        return self.started_template.definition

    @property
    def secrets(self) -> list[str]:
        """The values to mask in its logs: those of `secret_env`, and those that its pod may still have."""
        sealed = self.sealed_replaced_secrets
        return [*super().secrets, *(crypto.unseal(sealed, self.pk) if sealed else ())]

    @property
    def name_for_others(self) -> str:
        """What it is called in the records of another environment, which other people may read."""
        return "a personal environment" if self.ownership_id else str(self)

    @property
    def people(self) -> frozenset[int] | None:
        return self.ownership.user_ids if self.ownership else None

    @property
    def running_template_id(self) -> str:
        return self.started_template_id

    @property
    def url(self) -> str | None:
        """The address of its first HTTP port, or None if the template that it runs has no such port."""
        return addresses.url(self.host) if self.definition.http_ports else None

    @property
    def version(self) -> Version:
        return Version(self.started_template_id, self.delivered_snapshot_id)

    @property
    def copying_update(self) -> "Update | None":
        """Return the update that is copying files into the workspace, or None."""
        update = self.last_update
        return update if update and update.state == Update.State.COPYING else None

    @property
    def is_blocked_by_update(self) -> bool:
        """Return whether the workspace is being replaced, so that nothing may run in it or write to it."""
        if update := self.copying_update:
            return update.step != Update.Step.STAGE or update.cause == Update.Cause.TEMPLATE
        return self.state == self.State.STARTING and self.template_id != self.started_template_id

    @property
    def may_use_file_server(self) -> bool:
        return self.state != self.State.DELETED and self.revision > 0 and not self.is_blocked_by_update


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
        """The steps of an update while its state is COPYING."""

        STAGE = "stage", "the new files are being sent, while the app goes on"
        STOP = "stop", "the app is stopping, and its files are saved if need be"
        APPLY = "apply", "the new revision is being made"

    id_prefix = "upd"
    ownership_column = "target_id"
    transitional_states = (State.COPYING, State.STARTING)

    state = FSMField(choices=State, default=State.COPYING, editable=False)
    cause = models.CharField(max_length=16, choices=Cause, db_default="publish")
    step = models.CharField(max_length=8, choices=Step, default=Step.STAGE, db_default="stage")
    target = models.ForeignKey(Environment, models.PROTECT, related_name="updates")
    source = models.ForeignKey(Environment, models.PROTECT, null=True, related_name="+")
    """The environment that a publish copies from."""
    template = models.ForeignKey(Template, models.PROTECT, null=True, related_name="+")
    """The template version that the environment runs afterwards. None keeps the present one."""
    snapshot_id = optional_id_field()
    """The snapshot with the new files. Empty means the files of `template`."""
    replace = models.BooleanField(default=False, db_default=False)
    sealed_variables = models.TextField(blank=True, default="", db_default="")
    """The `env` and `secret_env` to add to the environment's own."""
    revision = models.PositiveIntegerField()

    undo_snapshot_id = optional_id_field()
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
        details = {"cause": self.cause, "conflict_count": self.conflict_count}
        return owners | details | {"source": self.source_id, "target": self.target_id}

    @property
    def change_kind(self) -> str:
        return PUBLICATION if self.cause == self.Cause.PUBLISH else super().change_kind

    @classmethod
    def event_types(cls) -> list[str]:
        states = (cls.State.COPYING, cls.State.DONE, cls.State.FAILED)
        return [*super().event_types(), *(f"{PUBLICATION}.{state}" for state in states)]

    @property
    def starts_app(self) -> bool:
        """Return whether the update starts the environment, and is done only once the app is ready."""
        return self.cause in (self.Cause.DEPLOY, self.Cause.ROLLBACK)

    @property
    def is_delivery(self) -> bool:
        """Return whether later updates compare against its files. A restore's include the app's data."""
        return self.cause != self.Cause.RESTORE


class Manifest(models.Model):
    """A copy of the list of files that an update has delivered. It has that update's id.

    Snapshots refer to it, so that a restored workspace can still tell its own files from delivered ones.
    """

    id = models.CharField(primary_key=True, max_length=32)
    content = models.BinaryField()
    """The JSON of `guest.program.revisions`, compressed with zlib."""
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.pk


class LaunchLink(InProject, Resource):
    """An address at which each person with access to the project gets an environment of their own."""

    id_prefix = "lnk"

    template_name = models.CharField("template", max_length=40)
    agent_ttl_s = models.FloatField(default=DEFAULT_TTL_S)
    app_ttl_s = models.FloatField(default=DEFAULT_TTL_S)

    class Meta:
        indexes = [newest_first_index("organization", name="launch_link_by_org")]

    def __str__(self) -> str:
        return self.template_name

    @property
    def url(self) -> str:
        return f"{settings.PUBLIC_URL.geturl()}/launch/{self.pk}"


def environments() -> models.QuerySet[Environment]:
    """Return all environments, joined with their project and last update, which most callers read."""
    return Environment.objects.select_related("project", "last_update")
