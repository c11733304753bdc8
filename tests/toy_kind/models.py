from django.db import models
from django_fsm import FSMField, transition

from environments.workloads.models import Workload, route_to
from kimo.core.scheduling.deadlines import due_soon


class Kiosk(Workload):
    class State(models.TextChoices):
        STARTING = "starting"
        OPEN = "open"
        CLOSED = "closed"

    id_prefix = "ksk"
    kind = "kiosk"
    transitional_states = (State.STARTING,)
    live_states = pod_states = (State.OPEN, State.STARTING)
    billed_states = (State.OPEN,)

    state = FSMField(choices=State, default=State.STARTING, editable=False)

    def __str__(self):
        return self.pk

    @transition(state, source=State.STARTING, target=State.OPEN)
    def open(self, pod):
        return route_to(pod)

    @transition(state, source=[State.STARTING, State.OPEN], target=State.CLOSED)
    def close(self):
        return {**route_to(None), "due_at": due_soon()}

    def get_rate(self):
        return self.compute_rate(self.definition.tier)

    @property
    def host(self):
        return self.pk
