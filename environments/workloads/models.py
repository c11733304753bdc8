from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, ClassVar

from django.conf import settings
from django.contrib.sessions.models import Session
from django.db import models
from django.db.models import Q
from django.utils import timezone

from billing import meters
from billing.metered import Metered, Rate
from environments.catalog.definition import Definition, PortDefinition
from environments.catalog.models import Template
from environments.runtime.pod import Pod, PodAddress
from environments.runtime.spec import MAIN, Owner, PodRef
from environments.workloads import addresses
from kimo.core import crypto
from kimo.core.db.schema import id_field
from kimo.core.db.state_machine import Columns, Condition
from kimo.core.errors import Invalid
from kimo.core.models import Resource
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.scheduling.deadlines import due_soon
from projects.models import ApiKey, Project


class Workload(Metered):
    """The base model of every kind: a row that runs a template in a pod, and is billed for it."""

    kind: ClassVar[str]
    pod_states: ClassVar[tuple[str, ...]]
    """The states in which it should have a pod."""
    live_states: ClassVar[tuple[str, ...]]
    """The states that are not final. The first is that of a workload that runs."""
    host: Any
    """The first label of its address."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="%(class)ss", db_index=False)
    template = models.ForeignKey(Template, models.PROTECT, related_name="+")

    generation = models.PositiveIntegerField(default=1)
    """Raised whenever the pod is to be replaced. Only a pod of this generation counts."""
    warm = models.BooleanField(default=False)
    """Whether its first pod came from a pool."""
    last_logs = models.TextField(blank=True)
    due_at = models.DateTimeField(null=True, default=due_soon)
    """When its next reconcile is due. None while it is settled."""

    # Only a routing cache: the runtime alone knows about pods.
    pod_ip = models.CharField(max_length=45, blank=True)
    pod_ports = models.JSONField(default=dict)

    class Meta:
        abstract = True

    def precondition(self) -> Q:
        return Q(state=self.state, generation=self.generation)

    def event_data(self) -> dict[str, Any]:
        return {"organization": self.organization_id, "project": self.project_id, "start": self.start}

    def compute_rate(self, tier: int, ends_by: datetime | None = None) -> Rate:
        return Rate(meters.get_compute_meter(tier, self.kind), generation=self.generation, ends_by=ends_by)

    def update_and_mark_due(self, *where: Condition, **columns: Any) -> bool:
        """Write the columns and make the row due for a reconcile. Returns False if another writer won."""
        return self.update_if_current(*where, **columns, due_at=due_soon())

    def update_if_changed(self, **columns: Any) -> None:
        """Write the columns and make the row due, unless they have these values or another writer won."""
        if any(getattr(self, name) != value for name, value in columns.items()):
            self.update_and_mark_due(**columns)

    def enqueue_reconcile(self) -> None:
        enqueue_reconcile(self.kind, self.pk)

    @property
    def routed_address(self) -> PodAddress:
        return PodAddress(self.pk, self.pod_ip, frozenset(self.pod_ports.items()))

    def confirm_pod(self, **columns: Any) -> bool:
        """Write the columns after creating a pod. If the row has changed, make it due and return False."""
        if not (is_current := self.update_and_mark_due(**columns)):
            type(self)._default_manager.filter(pk=self.pk).update(due_at=timezone.now())
        return is_current

    def is_served_by(self, pods: Sequence[Pod]) -> bool:
        """Return whether `pods` is exactly one serving pod, of this generation and at the routed address."""
        return [(pod.ref, pod.serving, pod.ip) for pod in pods] == [(self.ref, True, self.pod_ip)]

    def find_port(self, name: str | None) -> PortDefinition:
        """Return the template's HTTP port of that name, or with None its first. Raises Invalid if missing."""
        for port in self.definition.http_ports:
            if name in (None, port.name):
                return port
        raise Invalid.field("port", f"Its template has no HTTP port{f' named {name!r}' if name else ''}.")

    @property
    def live(self) -> bool:
        return self.state in self.live_states

    @property
    def needs_pod(self) -> bool:
        return self.state in self.pod_states

    @property
    def definition(self) -> Definition:
        """The definition of the template that this generation runs."""
        return self.template.definition

    @property
    def running_template_id(self) -> str:
        return self.template_id

    @property
    def own_tier(self) -> int | None:
        """The tier that was chosen for this workload, or None if it runs at its template's."""
        return None

    @property
    def urls(self) -> dict[str, str]:
        return addresses.urls(self.host, self.definition)

    @property
    def route_id(self) -> str:
        """The id by which the gateway and its logins know the workload."""
        return self.pk

    @property
    def people(self) -> frozenset[int] | None:
        """The ids of the users that it is personal to, or None if its whole project has access."""
        return None

    @property
    def secrets(self) -> Iterable[str]:
        """The values to redact from its logs."""
        return ()

    @property
    def start(self) -> str:
        return "warm" if self.warm else "cold"

    @property
    def owner(self) -> Owner:
        return Owner(self.kind, self.pk, self.project_id)

    @property
    def ref(self) -> PodRef:
        return PodRef(self.owner, MAIN, self.generation)


class SecretVariables(models.Model):
    """Adds secret variables, encrypted with the row's id so that a copy in another row cannot be read."""

    sealed_secret_env = models.TextField(blank=True)

    class Meta:
        abstract = True

    @property
    def secret_env(self) -> dict[str, str] | None:
        return crypto.unseal(self.sealed_secret_env, self.pk) if self.sealed_secret_env else None

    @property
    def secrets(self) -> Iterable[str]:
        return (self.secret_env or {}).values()


class WorkloadLogin(Resource):
    """A browser's access to a private workload, on behalf of the key or the console session that asked."""

    id_prefix = "lgn"

    workload_id = id_field()
    key = models.ForeignKey(ApiKey, models.CASCADE, null=True, related_name="+")
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+")
    password_digest = models.CharField(max_length=64, blank=True)
    """A digest of the user's password hash at the time, so that a new password ends the login."""
    session = models.ForeignKey(
        Session, models.DO_NOTHING, null=True, related_name="+", db_constraint=False, db_index=False
    )
    """The console session, whose end also ends the login."""
    expires_at = models.DateTimeField(db_index=True)


class LoginLink(models.Model):
    """Gives one browser a login's cookie for one host, once."""

    digest = models.CharField(primary_key=True, max_length=64, db_collation="C")
    login = models.ForeignKey(WorkloadLogin, models.CASCADE, related_name="+")
    remaining = models.JSONField()
    """The origins that the browser has yet to get a cookie from, and last the URL to end at."""
    expires_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return f"Link to {self.login_id}"


def route_to(pod: Pod | None) -> Columns:
    """Return the columns that route a workload to the pod, or to nowhere if there is no serving pod."""
    if pod and pod.serving:
        return {"pod_ip": pod.ip, "pod_ports": pod.ports}
    return {"pod_ip": "", "pod_ports": {}}


def count_live(workloads: models.QuerySet[Any]) -> dict[str, int]:
    """Return how many of the workloads are in each of their model's `live_states`."""
    states = workloads.model.live_states
    counts = workloads.filter(state__in=states).values_list("state").annotate(count=models.Count("*"))
    return dict.fromkeys(states, 0) | dict(counts)
