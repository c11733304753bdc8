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
    """It lasts from when its template is ready until that is deprecated and the last spare is gone."""

    id_prefix = "pol"

    template = models.OneToOneField(Template, models.PROTECT, related_name="pool")
    kind = models.CharField(max_length=32)
    size = models.PositiveIntegerField()
    failures = models.PositiveIntegerField(default=0)
    """How many rounds of spares in a row did not start, or did not last."""
    problem = models.TextField(blank=True)
    resting_until = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return str(self.template)


class Spare(SecretVariables, Resource):
    """A pod with no owner yet. It has the id that its owner will have, and its row goes when it is claimed.

    It keeps no trace, because that of its owner begins with the claim.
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
    """Which run of which pod became ready. Any other is not handed out."""
    guest_contact = models.JSONField(null=True)
    ready_at = models.DateTimeField(null=True)
    due_at = models.DateTimeField(null=True, default=due_soon, db_index=True)

    def __str__(self) -> str:
        return self.pk

    def update_if_current(self, **columns: Any) -> bool:
        """False means that it has been claimed or has changed state since it was read."""
        if won := bool(Spare.objects.filter(pk=self.pk, state=self.state).update(**columns)):
            for name, value in columns.items():
                setattr(self, name, value)
        return won

    def is_intact_in(self, pod: Pod) -> bool:
        return pod.serving and run_of(pod) == self.run

    @property
    def ref(self) -> PodRef:
        return PodRef(Owner(self.pool.kind, self.pk, ""), MAIN, 1)


def run_of(pod: Pod) -> str:
    return f"{pod.uid}/{pod.restarts}"


def spares() -> models.QuerySet[Spare]:
    return Spare.objects.select_related("pool__template")


def pools_with_levels() -> models.QuerySet[Any]:
    """Each with a count of its spares in each state, under that state's name."""
    levels = {state: Count("spares", filter=Q(spares__state=state)) for state in Spare.State.values}
    return Pool.objects.annotate(**levels)
