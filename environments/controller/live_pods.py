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
from environments.runtime.workloads import PodEvent
from kimo.core.db.connections import connection_scope


class LivePods:
    """The pods that have an address and have not begun to end. They are kept through a runtime outage."""

    def __init__(self) -> None:
        self._by_uid: dict[str, Pod] = {}
        self._by_ip: dict[str, list[Pod]] = {}
        """A list is only ever replaced, so other threads can read it with no lock."""
        self._started = threading.Lock()

    def start(self) -> None:
        """Start the watch on a thread, unless it has been started."""
        if self._started.acquire(blocking=False):
            threading.Thread(target=keep_running, args=[self._watch, threading.Event()], daemon=True).start()

    def is_known(self, address: PodAddress) -> bool:
        """Return whether the watch shows that the address is its owner's, without blocking."""
        return _is_held(address, self._by_ip.get(address.ip, []))

    def check(self, address: PodAddress) -> bool:
        """Return whether the address is its owner's. Asks the runtime unless the watch shows that it is.

        Raises RuntimeUnavailable if neither can tell, as in a process that started during an outage.
        """
        self.start()
        return self.is_known(address) or _is_held(address, current.workloads().list(ip=address.ip))

    def record(self, event: PodEvent) -> None:
        """Apply an event of the watch. A resync replaces all pods at once."""
        by_uid, by_ip = ({}, {}) if event.is_resync else (self._by_uid, self._by_ip)
        for pod in event.pods:
            earlier = by_uid.pop(pod.uid, pod)
            if pod.ip and not pod.ended_or_terminating:
                by_uid[pod.uid] = pod
            for ip in {earlier.ip, pod.ip}:  # Each list changes in one step, so no reader misses the pod.
                others = [each for each in by_ip.get(ip, []) if each.uid != pod.uid]
                by_ip[ip] = [*others, pod] if pod.uid in by_uid and ip == pod.ip else others
                if not by_ip[ip]:
                    del by_ip[ip]
        self._by_uid, self._by_ip = by_uid, by_ip

    def _watch(self) -> None:
        """Record the runtime's pods and their changes, until the watch fails."""
        with connection_scope():
            runtime = current.workloads()
        with closing(runtime.watch(probes_readiness=False)) as events:
            for event in events:
                self.record(event)


def _is_held(address: PodAddress, pods: Iterable[Pod]) -> bool:
    """Return whether the newest live pod at the address is its owner's. Others may be on dead nodes."""
    ports = dict(address.ports)
    holders = (pod for pod in pods if pod.has_address(address.ip, ports) and not pod.ended_or_terminating)
    newest = max(holders, key=lambda pod: pod.created_at, default=None)
    return newest is not None and newest.address == address


live_pods = LivePods()
