from environments.snapshots.models import Snapshot
from kimo.core.observability.heartbeats import PORTER
from kimo.core.scheduling.controllers import Controller, lazy, register

register(
    Controller(
        name=Snapshot.kind,
        reconcile=lazy("environments.snapshots.reconciler.reconcile"),
        process=PORTER,
        rows=Snapshot.objects.all(),
    )
)
# It has no rows: the reconciler of a pod that waits for a snapshot keeps queuing it.
register(Controller(name="restore", reconcile=lazy("environments.snapshots.restores.send"), process=PORTER))
