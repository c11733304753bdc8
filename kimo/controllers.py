from kimo.core.observability.heartbeats import PORTER
from kimo.core.scheduling.controllers import Controller, lazy, register

register(
    Controller(
        name="retention", reconcile=lazy("kimo.ops.retention.delete_old"), process=PORTER, every_s=3600
    )
)
