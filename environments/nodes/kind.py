"""What shared code asks of nodes. They go by their names here, since the runtime knows no other."""

from collections.abc import Collection, Iterable, Iterator

from environments.controller.kinds import Kind
from environments.nodes import reconciler
from environments.nodes.models import LIVE, Node
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import Declined
from kimo.core.scheduling import deadlines


class Nodes(Kind):
    def reconcile(self, owner_id: str, actor: str) -> None:
        reconciler.reconcile(owner_id, actor)

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        ids = deadlines.claim_due(Node.objects.all())
        return Node.objects.filter(pk__in=ids).values_list("name", flat=True) if ids else ()

    def suspects(self, pods: Collection[Pod]) -> Iterator[str]:
        try:
            hosts = {host.name: host for host in current.nodes().list()}
        except Declined:  # Kimo may not see nodes. The watcher says so.
            return
        for node in Node.objects.filter(LIVE):
            host = hosts.pop(node.name, None)
            is_well = host and (host.uid, host.problem, host.cordoned) == (node.uid, "", False)
            if not (is_well and node.state == Node.State.READY):
                yield node.name
        yield from hosts
