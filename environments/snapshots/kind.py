"""What shared code asks of snapshots. They have no pod, and all of their work is the porter's."""

from environments.controller.kinds import RowKind
from environments.snapshots import tasks
from environments.snapshots.models import Snapshot
from kimo.core.scheduling.tasks import enqueue


class Snapshots(RowKind):
    model = Snapshot

    def reconcile(self, owner_id: str, actor: str) -> None:
        enqueue(tasks.advance, owner_id)
