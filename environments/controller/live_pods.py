"""Tells whether a route still leads to its workload's pod, from this process's own watch of the pods.

A row's route is out of date while the watcher is behind or the database is down. By then its address may
belong to another tenant's pod.
"""

import threading
from collections.abc import Iterable
from contextlib import closing

from environments.controller.watcher import keep_running
from environments.runtime import current
from environments.runtime.pod import Pod, PodAddress
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.db.connections import connection_scope

# By the owner's id, and then by the pod's uid.
AddressesByOwner = dict[str, dict[str, PodAddress]]


class LivePods:
    """The addresses of the pods that have not begun to end. They are kept through a runtime outage."""

    def __init__(self) -> None:
        self._by_owner: AddressesByOwner = {}
        """An inner dict is only ever replaced, so other threads can read with no lock."""
        self._has_listed = self._has_failed = False
        self._started = threading.Lock()

    def start(self) -> None:
        """Start the watch on a thread, unless it has been started."""
        if self._started.acquire(blocking=False):
            threading.Thread(target=keep_running, args=[self._watch, threading.Event()], daemon=True).start()

    def is_known(self, address: PodAddress) -> bool:
        """Return whether the watch has seen a live pod at the address, without blocking.

        A process that has never reached the runtime trusts every route, so that workloads are still served.
        """
        if self._has_failed and not self._has_listed:
            return True
        return address in self._by_owner.get(address.owner_id, {}).values()

    def check(self, address: PodAddress) -> bool:
        """Return whether the address is a live pod's. Asks the runtime if the watch has not seen that pod."""
        self.start()
        if self.is_known(address):
            return True
        try:
            pods = current.workloads().list(address.owner_id)
        except RuntimeUnavailable:
            return not self._has_listed
        return any(pod.address == address and not pod.ended_or_terminating for pod in pods)

    def _watch(self) -> None:
        """Record the runtime's pods and their changes, until the watch fails."""
        try:
            with connection_scope():
                runtime = current.workloads()
            with closing(runtime.watch(probes_readiness=False)) as events:
                for event in events:
                    self._by_owner = _apply(event.pods, {} if event.is_resync else self._by_owner)
                    self._has_listed = True
        finally:
            self._has_failed = True


def _apply(pods: Iterable[Pod], by_owner: AddressesByOwner) -> AddressesByOwner:
    """Add the live pods to `by_owner`, remove the others from it, and return it."""
    for pod in pods:
        owner_id = pod.ref.owner.id
        own = by_owner.get(owner_id, {}) | {pod.uid: pod.address}
        if pod.ended_or_terminating:
            del own[pod.uid]
        by_owner[owner_id] = own
        if not own:
            del by_owner[owner_id]
    return by_owner


live_pods = LivePods()
