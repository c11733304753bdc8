from kimo.core.observability.heartbeats import PORTER
from kimo.core.scheduling.concurrency import ConcurrencyLimit
from kimo.core.scheduling.controllers import Controller, lazy, register
from projects.models import Organization, Project

delete_old = lazy("kimo.ops.retention.delete_old")

register(Controller(name="retention", reconcile=delete_old, process=PORTER, every_s=3600))


for model in (Project, Organization):
    name = model._meta.model_name
    register(
        Controller(
            name=f"{name}-deletion",
            reconcile=lazy(f"kimo.ops.purge.purge_{name}"),
            process=PORTER,
            rows=model.objects.all(),
            limit=ConcurrencyLimit(2, each=1),
        )
    )
