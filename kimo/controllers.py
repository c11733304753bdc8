from kimo.core.observability.heartbeats import PORTER
from kimo.core.scheduling.controllers import Controller, lazy, register

delete_old = lazy("kimo.ops.retention.delete_old")

register(Controller(name="retention", reconcile=delete_old, process=PORTER, every_s=3600))
