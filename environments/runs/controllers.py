from environments.runs import disk_usage, reconciler
from environments.runs.models import Run
from kimo.core.observability.heartbeats import PORTER
from kimo.core.scheduling.controllers import Controller, register

running = Run.objects.filter(state=Run.State.RUNNING)
register(Controller(name=Run.kind, reconcile=reconciler.reconcile, rows=Run.objects.all(), polled=running))

register(
    Controller(
        name="disk-usage", reconcile=disk_usage.measurer.run, process=PORTER, every_s=disk_usage.INTERVAL_S
    )
)
