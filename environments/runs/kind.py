"""What shared code asks of runs."""

from django.db.models import Q

from environments.controller.kinds import RowKind
from environments.runs import reconciler
from environments.runs.models import Run


class Runs(RowKind):
    model = Run
    watched = Q(state=Run.State.RUNNING)

    def reconcile(self, owner_id: str, actor: str) -> None:
        reconciler.reconcile(owner_id, actor)
