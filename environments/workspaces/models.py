from typing import Any

from django.db import models
from django.db.models import Q
from django_fsm import FSMField, transition

from billing.metered import Rate
from environments.catalog.definition import Definition
from environments.catalog.models import Template
from environments.control import addresses
from environments.control.models import SecretVariables, route_to
from environments.runs.models import Workplace
from environments.runtime.pod import Pod
from kimo.core.deadlines import soon
from kimo.core.machine import Columns, StateMachine

DEFAULT_TTL_S = 900.0
LIVE = ~Q(state="deleted")


class Environment(SecretVariables, Workplace):
    class State(models.TextChoices):
        STARTING = "starting"
        ACTIVE = "active"
        SUSPENDED = "suspended"
        FAILED = "failed"
        DELETED = "deleted"

    id_prefix = "env"
    kind = "environment"
    passing_states = (State.STARTING,)
    pod_states = queue_states = (State.STARTING, State.ACTIVE)
    run_states = billed_states = (State.ACTIVE,)
    outlives_guest = True

    name = models.CharField(max_length=100)
    host = models.CharField(max_length=63)
    public = models.BooleanField(default=False)
    env = models.JSONField(default=dict)
    agent_ttl_s = models.FloatField(default=DEFAULT_TTL_S)
    app_ttl_s = models.FloatField(default=DEFAULT_TTL_S)

    state = FSMField(choices=State, default=State.STARTING, editable=False)
    started_template = models.ForeignKey(Template, models.PROTECT, related_name="+")
    """What this generation runs. `template` is for the next."""
    recovering = models.BooleanField(default=False)
    """Nobody asked for this start, so it earns no time on the timers."""

    revision = models.PositiveIntegerField(default=0)
    """Of the workspace that is in use. 0 before it is made, and after it is removed."""
    last_revision = models.PositiveIntegerField(default=1)
    pruned_revision = models.PositiveIntegerField(default=1)
    """Up to here, no revision but the one in use is left on the volume."""
    publication = models.ForeignKey("Publication", models.PROTECT, null=True, related_name="+")
    """The latest one into this environment."""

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
            models.Index(fields=["pod_ip"], condition=Q(state="active"), name="environment_address"),
        ]

    def __str__(self) -> str:
        return self.name

    @transition(state, source=State.SUSPENDED, target=State.STARTING)
    def wake(self) -> Columns:
        return self.next_generation()

    @transition(state, source=State.STARTING, target=State.ACTIVE)
    def activate(self, pod: Pod) -> Columns:
        return {**route_to(pod), "last_logs": ""}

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
        return {**self._unrouted(), "sealed_secret_env": "", "revision": max(self.revision, 1)}

    def next_generation(self) -> Columns:
        return {
            **self._unrouted(),
            "generation": self.generation + 1,
            "started_template_id": self.template_id,
            "recovering": False,
            "last_logs": "",
        }

    def _unrouted(self) -> Columns:
        return {**route_to(None), **self.without_guest(), "due_at": soon()}

    def summary(self) -> dict[str, Any]:
        template = Template.objects.filter(pk=self.started_template_id).values_list("name", flat=True)
        about = {"name": self.name, "status": self.state, "template": template.get()}
        return super().summary() | about | {"url": self.url}

    def rate(self) -> Rate:
        return self.compute_rate(self.definition.tier)

    def ttl_s(self, activity: str) -> float:
        return {"agent": self.agent_ttl_s, "app": self.app_ttl_s}[activity]

    @property
    def idle_s(self) -> float:
        return self.agent_ttl_s

    @property
    def passing(self) -> bool:
        return super().passing or self.receiving

    @property
    def definition(self) -> Definition:
        return self.started_template.definition

    @property
    def url(self) -> str:
        return addresses.url(self.host)

    @property
    def receiving(self) -> bool:
        return self.publication is not None and self.publication.passing


class Publication(StateMachine):
    """One copy of a workspace to a sibling, as a new revision there."""

    class State(models.TextChoices):
        COPYING = "copying"
        DONE = "done"
        FAILED = "failed"

    id_prefix = "pub"
    passing_states = (State.COPYING,)

    state = FSMField(choices=State, default=State.COPYING, editable=False)
    source = models.ForeignKey(Environment, models.PROTECT, related_name="+")
    source_revision = models.PositiveIntegerField()
    target = models.ForeignKey(Environment, models.PROTECT, related_name="publications")
    revision = models.PositiveIntegerField()

    @transition(state, source=State.COPYING, target=State.DONE)
    def finish(self) -> None: ...

    @transition(state, source=State.COPYING, target=State.FAILED)
    def fail(self) -> None: ...

    def summary(self) -> dict[str, Any]:
        owners = {"organization": self.target.organization_id, "project": self.target.project_id}
        return owners | {"source": self.source_id, "target": self.target_id}


def environments() -> models.QuerySet[Environment]:
    """With the rows that nearly every caller goes on to read."""
    return Environment.objects.select_related("project", "publication")
