"""The periodic comparison of all pods with all rows, which catches whatever an event or a task has missed."""

from environments.controller import pod_actions
from environments.controller.registry import pod_controllers
from environments.runtime import current
from kimo.core.scheduling.controllers import enqueue_reconcile


def sweep(key: str = "", actor: str = "") -> None:
    """Queue a reconcile for each owner that has drifted, and delete ended owners' policies and secrets."""
    runtime = current.workloads()
    attachments, pods = runtime.list_attachments(), runtime.list(builders=True)
    names_in_use = {pod.ref.name for pod in pods}
    for kind, controller in pod_controllers().items():
        for owner_id in set(controller.find_drifted([pod for pod in pods if pod.ref.owner.kind == kind])):
            enqueue_reconcile(kind, owner_id, "sweep")
        unused = [ref for ref in attachments if ref.owner.kind == kind and ref.name not in names_in_use]
        unfinished = controller.find_unfinished({ref.owner.id for ref in unused})
        for ref in unused:
            if ref.owner.id not in unfinished:
                pod_actions.undeploy(ref, pods=[])
