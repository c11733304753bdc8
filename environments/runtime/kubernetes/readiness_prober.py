"""Runs each new pod's readiness check ahead of its kubelet, and annotates the pod with an early pass.

A kubelet probes once a second at best, and a new app nearly always misses the first probe.
"""

import logging
import socket
import time
from contextlib import suppress
from datetime import datetime
from threading import Event, Semaphore, Thread
from urllib.parse import quote

from environments.runtime.kubernetes.client import KubernetesClient, ignore_status
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.kubernetes.early_pass import ProbeWait, read_probe_wait
from environments.runtime.kubernetes.manifests import EARLY_PASS
from environments.runtime.spec import MAIN
from environments.runtime.workloads import RuntimeUnavailable

MAX_THREADS = 100
# Counted from the container's start. An older status may be from a dead node, whose IPs get reused.
DEADLINE_S = 30
# The pause grows with the number of pods being probed, so that many cost no more than one.
PAUSE_PER_POD_S = 0.015
TIMEOUT_S = 1
HANG_UP_S = 0.005
# An early pass lasts this much longer than the probe's period, for the kubelet's timeout and report.
MARGIN_S = 5

log = logging.getLogger(__name__)


class ReadinessProber:
    """Probes the pods that one watch reports, each in a thread of its own."""

    def __init__(self, client: KubernetesClient, collection: str) -> None:
        self._client, self._collection = client, collection
        self._probes: dict[str, tuple[str, Event]] = {}
        """For each pod's uid, the stamp of its ProbeWait and the event that cancels its thread."""
        self._slots = Semaphore(MAX_THREADS)
        self._polling: set[Event] = set()

    def observe(self, pod: Manifest, is_deleted: bool = False) -> None:
        """Start a thread for a pod that waits for its probe, and cancel the thread of a wait that is over.

        Each wait gets only one thread, so that a pod cannot stay ready against its kubelet's verdict.
        """
        uid, wait = pod["metadata"]["uid"], None if is_deleted else read_probe_wait(pod)
        if uid in self._probes and not (wait and wait.stamp == self._probes[uid][0]):
            self._probes.pop(uid)[1].set()
        if wait and uid not in self._probes and self._slots.acquire(blocking=False):
            self._probes[uid] = wait.stamp, (cancelled := Event())
            Thread(target=self._probe_and_annotate, args=[pod, wait, cancelled], daemon=True).start()

    def close(self) -> None:
        """Cancel all threads, since with no watch they could not tell that an IP has gone to another pod."""
        for _, cancelled in self._probes.values():
            cancelled.set()

    def _probe_and_annotate(self, pod: Manifest, wait: ProbeWait, cancelled: Event) -> None:
        """Give the pod an early pass once its check passes, and revoke that if it expires. Frees a slot."""
        probe = next(each for each in pod["spec"]["containers"] if each["name"] == MAIN)["readinessProbe"]
        until = wait.passed_until
        try:
            if not until and self._poll(pod["status"]["podIP"], probe, wait, cancelled):
                until = int(time.time()) + 1 + probe["periodSeconds"] + MARGIN_S
                self._annotate(pod, f"{wait.stamp} {until}")
            if until and not cancelled.wait(until - time.time()):
                self._annotate(pod, f"{wait.stamp} -1")  # An expiry alone would cause no watch event.
        except RuntimeUnavailable as outage:
            log.info("%s must wait for its kubelet: %s", pod["metadata"]["name"], outage)
        finally:
            self._slots.release()

    def _poll(self, ip: str, probe: Manifest, wait: ProbeWait, cancelled: Event) -> bool:
        """Repeat the probe, and return whether it passed before the deadline and was not cancelled."""
        began, pause_s = time.time(), 0.0
        deadline = min(began, datetime.fromisoformat(wait.started_at).timestamp()) + DEADLINE_S
        self._polling.add(cancelled)
        try:
            while not cancelled.wait(pause_s) and time.time() < deadline:
                if passes(ip, probe):
                    return not cancelled.is_set()
                pause_s = max(PAUSE_PER_POD_S * len(self._polling), (time.time() - began) / 20)
            return False
        finally:
            self._polling.discard(cancelled)

    def _annotate(self, pod: Manifest, value: str) -> None:
        """Set the pod's EARLY_PASS annotation, unless the pod is gone or another has its name."""
        patch = {"metadata": {"uid": pod["metadata"]["uid"], "annotations": {EARLY_PASS: value}}}
        with ignore_status(404, 409, 422):
            self._client.merge_patch(f"{self._collection}/{pod['metadata']['name']}", patch)


def passes(ip: str, probe: Manifest) -> bool:
    """Run a probe once, and return whether it clearly passes. A redirect is left to the kubelet."""
    if not (check := probe.get("httpGet") or probe.get("tcpSocket")):
        return False
    with suppress(OSError), socket.create_connection((ip, check["port"]), TIMEOUT_S) as connection:
        if "tcpSocket" in probe:
            return _reaches_app(connection)
        target, host = quote(check["path"], safe="/?&=%:;,+@"), f"[{ip}]" if ":" in ip else ip
        head = f"GET {target} HTTP/1.1\r\nHost: {host}:{check['port']}\r\nUser-Agent: kube-probe/kimo\r\n"
        connection.sendall(f"{head}Accept: */*\r\nConnection: close\r\n\r\n".encode())
        response = connection.recv(2**16)
        with suppress(OSError):
            connection.settimeout(HANG_UP_S)
            connection.recv(2**16)  # Apps log an error if their response is cut off.
        return response.startswith((b"HTTP/1.0 2", b"HTTP/1.1 2"))
    return False


def _reaches_app(connection: socket.socket) -> bool:
    """Return whether an app is behind the connection. A proxy with no app hangs up first, or resets."""
    connection.settimeout(HANG_UP_S)
    with suppress(TimeoutError):
        return bool(connection.recv(2**16))
    connection.settimeout(TIMEOUT_S)
    connection.shutdown(socket.SHUT_WR)
    connection.recv(2**16)
    return True
