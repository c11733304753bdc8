"""What shared code asks of runs."""

from collections.abc import Iterable

from environments.control.kinds import Kind
from environments.runs import reconciler
from environments.runs.models import Run
from kimo.core import deadlines


class Runs(Kind):
    def reconcile(self, owner_id: str, actor: str) -> None:
        reconciler.reconcile(owner_id, actor)

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        ids = deadlines.claim_due(Run.objects.all())
        if polling:
            ids.update(Run.objects.filter(state=Run.State.RUNNING).values_list("pk", flat=True))
        return ids
