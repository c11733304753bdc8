from typing import Any

from django.db import models
from django.db.models import Count, Q
from django.utils import timezone

from environments.catalog.models import Template
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN, Owner, PodRef
from environments.workloads.models import SecretVariables
from kimo.core.models import Resource
from kimo.core.scheduling.deadlines import due_soon


class Pool(Resource):
    """A template's warm pool. It exists until the template is deprecated and the last spare is gone."""

    id_prefix = "pol"

    template = models.OneToOneField(Template, models.PROTECT, related_name="pool")
    kind = models.CharField(max_length=32)
    size = models.PositiveIntegerField()
    failures = models.PositiveIntegerField(default=0)
    """How many rounds of spares in a row did not start, or did not last."""
    problem = models.TextField(blank=True)
    backoff_until = models.DateTimeField(default=timezone.now, db_column="resting_until")

    def __str__(self) -> str:
        return str(self.template)


class Spare(SecretVariables, Resource):
    """An unclaimed pod of a warm pool. It has its future workload's id, and a claim deletes the row.

    Its changes of state are not recorded, because the workload's trace begins with the claim.
    """

    class State(models.TextChoices):
        WARMING = "warming"
        READY = "ready"
        DROPPED = "dropped"

    pool = models.ForeignKey(Pool, models.PROTECT, related_name="spares")
    state = models.CharField(max_length=16, choices=State, default=State.WARMING)
    public_ports = models.JSONField(default=dict)
    is_seeded = models.BooleanField(default=False)
    is_wiped = models.BooleanField(default=False)
    run = models.TextField(blank=True)
    """The `run_id` of the pod that became ready. A replaced or restarted pod is never handed out."""
    guest_contact = models.JSONField(null=True)
    ready_at = models.DateTimeField(null=True)
    due_at = models.DateTimeField(null=True, default=due_soon, db_index=True)

    def update_if_current(self, **columns: Any) -> bool:
        """Write the columns and return True, or False if the spare has been claimed or changed state."""
        if updated := bool(Spare.objects.filter(pk=self.pk, state=self.state).update(**columns)):
            for name, value in columns.items():
                setattr(self, name, value)
        return updated

    def is_served_by(self, pod: Pod) -> bool:
        """Return whether this pod is serving, and is the one that became ready with no restart since."""
        return pod.serving and run_id(pod) == self.run

    @property
    def ref(self) -> PodRef:
        return PodRef(Owner(self.pool.kind, self.pk, ""), MAIN, 1)


def run_id(pod: Pod) -> str:
    """Return an id that changes whenever the pod is replaced or its container restarts."""
    return f"{pod.uid}/{pod.restarts}"


def spares() -> models.QuerySet[Spare]:
    return Spare.objects.select_related("pool__template")


def pools_with_counts() -> models.QuerySet[Any]:
    """Return all pools, annotated with their numbers of spares as `warming`, `ready` and `dropped`."""
    counts = {state: Count("spares", filter=Q(spares__state=state)) for state in Spare.State.values}
    return Pool.objects.annotate(**counts)
