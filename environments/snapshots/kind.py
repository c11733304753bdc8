"""What shared code asks of snapshots. They have no pod, and all of their work is the porter's."""

from collections.abc import Iterable

from environments.control.kinds import Kind
from environments.snapshots import tasks
from environments.snapshots.models import Snapshot
from kimo.core import deadlines
from kimo.core.tasks import enqueue


class Snapshots(Kind):
    def reconcile(self, owner_id: str, actor: str) -> None:
        enqueue(tasks.advance, owner_id)

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        return deadlines.claim_due(Snapshot.objects.all())
