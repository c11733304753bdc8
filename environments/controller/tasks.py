from celery import shared_task

from environments.controller.kinds import registry
from environments.controller.pod_actions import undeploy
from environments.runtime import current
from kimo.core import signals
from kimo.core.observability import heartbeats
from kimo.core.scheduling import agenda
from kimo.core.scheduling.tasks import enqueue, postponed_by_outages


@shared_task
def reconcile(kind: str, owner_id: str, actor: str = "worker") -> bool:
    """Returns whether it got through, as `sweep` does."""
    with postponed_by_outages(owner_id):
        registry[kind].reconcile(owner_id, actor)
        return True
    return False


@shared_task
def tick() -> None:
    """Each second: queue what is due."""
    with postponed_by_outages("The tick"):
        polling = not heartbeats.is_beating(heartbeats.WATCH)
        if polling or agenda.ticks.has_work():
            for name, kind in registry.items():
                kind.keep_time("tick")
                for owner_id in kind.claim_due(polling=polling):
                    enqueue(reconcile, name, owner_id)
            signals.ticked.send_robust(None)
        heartbeats.beat(heartbeats.TICK)


@shared_task
def sweep() -> bool:
    """The net under everything else. It only finds what is out of line: `reconcile` decides."""
    with postponed_by_outages("The sweep"):
        runtime = current.workloads()
        attachments, pods = runtime.attachments(), runtime.list(builders=True)
        names_in_use = {pod.ref.name for pod in pods}
        for name, kind in registry.items():
            for owner_id in set(kind.suspects([pod for pod in pods if pod.ref.owner.kind == name])):
                enqueue(reconcile, name, owner_id, "sweep")
            unused = [ref for ref in attachments if ref.owner.kind == name and ref.name not in names_in_use]
            finished = set(kind.finished({ref.owner.id for ref in unused}))
            for ref in unused:
                if ref.owner.id in finished:
                    undeploy(ref, pods=[])
        return True
    return False
