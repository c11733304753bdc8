from datetime import datetime
from typing import Any, ClassVar

from django.db import models
from django.db.models import Q

from billing import meters
from billing.metered import Metered, Rate
from environments.control import tasks
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN, Owner, PodRef
from kimo.core.deadlines import soon
from kimo.core.machine import Columns
from kimo.core.tasks import enqueue


class Workload(Metered):
    """What every kind has. A subclass adds `organization` and `project`."""

    kind: ClassVar[str]
    project_id: str

    generation = models.PositiveIntegerField(default=1)
    """Raised whenever the pod is to be replaced. Only a pod of this generation counts."""
    warm = models.BooleanField(default=False)
    """Whether its first pod came from a pool."""
    last_logs = models.TextField(blank=True)
    due_at = models.DateTimeField(null=True, default=soon)
    """When to look at it again. Empty while everything is as it should be."""

    # Only a routing cache: the runtime alone knows about pods.
    pod_ip = models.CharField(max_length=45, blank=True)
    pod_ports = models.JSONField(default=dict)

    class Meta:
        abstract = True

    def fence(self) -> Q:
        return Q(state=self.state, generation=self.generation)

    def summary(self) -> dict[str, Any]:
        return {"organization": self.organization_id, "project": self.project_id, "start": self.start}

    def compute_rate(self, tier: int, ends_by: datetime | None = None) -> Rate:
        return Rate(meters.compute(tier, self.kind), generation=self.generation, ends_by=ends_by)

    def note(self, **columns: Any) -> None:
        """Write what has been seen, if it is news."""
        if any(getattr(self, name) != value for name, value in columns.items()):
            self.amend(**columns, due_at=soon())

    def hurry(self) -> None:
        enqueue(tasks.reconcile, self.kind, self.pk)

    @property
    def start(self) -> str:
        return "warm" if self.warm else "cold"

    @property
    def owner(self) -> Owner:
        return Owner(self.kind, self.pk, self.project_id)

    @property
    def ref(self) -> PodRef:
        return PodRef(self.owner, MAIN, self.generation)


class LoginLink(models.Model):
    """Lets one browser into a private workload, once."""

    digest = models.CharField(primary_key=True, max_length=64, db_collation="C")
    workload_id = models.CharField(max_length=32, db_collation="C")
    actor = models.TextField()
    expires_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return f"Login to {self.workload_id}"


def route_to(pod: Pod | None) -> Columns:
    return (
        {"pod_ip": pod.ip, "pod_ports": pod.ports} if pod and pod.serving else {"pod_ip": "", "pod_ports": {}}
    )
