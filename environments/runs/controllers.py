from environments.runs import reconciler
from environments.runs.models import Run
from kimo.core.scheduling.controllers import Controller, register

running = Run.objects.filter(state=Run.State.RUNNING)
register(Controller(name=Run.kind, reconcile=reconciler.reconcile, rows=Run.objects.all(), polled=running))
