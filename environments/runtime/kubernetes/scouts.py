"""A kubelet probes once a second at best, and a new app nearly always misses the first probe.

So the watch tries each new pod's check meanwhile, and notes an early pass. A failure costs only time.
"""

import logging
import socket
import threading
import time
from contextlib import suppress
from datetime import datetime
from urllib.parse import quote

from environments.runtime.kubernetes import early
from environments.runtime.kubernetes.client import Client, accepting
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.spec import MAIN
from environments.runtime.workloads import RuntimeUnavailable

MOST_AT_ONCE = 100
# From the container's start. An older report may be a dead node's, whose addresses are given out again.
PATIENCE_S = 30
# For each pod that is being checked, so that a crowd costs no more than one.
PAUSE_S = 0.015
TIMEOUT_S = 1
HANG_UP_S = 0.005
# Beyond the probe's period: for its time-out, and for the kubelet's report.
MARGIN_S = 5

log = logging.getLogger(__name__)


class Scouts:
    def __init__(self, client: Client, collection: str) -> None:
        self._client, self._collection = client, collection
        self._errands: dict[str, tuple[str, threading.Event]] = {}
        """By pod: the stamp of its wait, and what calls its scout back."""
        self._room = threading.Semaphore(MOST_AT_ONCE)
        self._checking: set[threading.Event] = set()

    def follow(self, pod: Manifest, is_gone: bool = False) -> None:
        """Each wait gets one scout, so a pod cannot stay ready against its kubelet."""
        uid, wait = pod["metadata"]["uid"], None if is_gone else early.wait_of(pod)
        if uid in self._errands and not (wait and wait.stamp == self._errands[uid][0]):
            self._errands.pop(uid)[1].set()
        if wait and uid not in self._errands and self._room.acquire(blocking=False):
            self._errands[uid] = wait.stamp, (over := threading.Event())
            threading.Thread(target=self._scout, args=[pod, wait, over], daemon=True).start()

    def close(self) -> None:
        """Without a watch, nobody would say that an address has become another pod's."""
        for _, over in self._errands.values():
            over.set()

    def _scout(self, pod: Manifest, wait: early.Wait, over: threading.Event) -> None:
        probe = next(each for each in pod["spec"]["containers"] if each["name"] == MAIN)["readinessProbe"]
        until = wait.passed_until
        try:
            if not until and self._sees_pass(pod["status"]["podIP"], probe, wait, over):
                until = int(time.time()) + 1 + probe["periodSeconds"] + MARGIN_S
                self._note(pod, f"{wait.stamp} {until}")
            if until and not over.wait(until - time.time()):
                self._note(pod, f"{wait.stamp} -1")  # It has lapsed, but only a change makes Kimo look.
        except RuntimeUnavailable as outage:
            log.info("%s must wait for its kubelet: %s", pod["metadata"]["name"], outage)
        finally:
            self._room.release()

    def _sees_pass(self, ip: str, probe: Manifest, wait: early.Wait, over: threading.Event) -> bool:
        began, pause_s = time.time(), 0.0
        deadline = min(began, datetime.fromisoformat(wait.started_at).timestamp()) + PATIENCE_S
        self._checking.add(over)
        try:
            while not over.wait(pause_s) and time.time() < deadline:
                if passes(ip, probe):
                    return not over.is_set()
                pause_s = max(PAUSE_S * len(self._checking), (time.time() - began) / 20)
            return False
        finally:
            self._checking.discard(over)

    def _note(self, pod: Manifest, text: str) -> None:
        with accepting(404, 409, 422):  # It is gone, and its name may be another's.
            self._client.merge(f"{self._collection}/{pod['metadata']['name']}", early.note(pod, text))


def passes(ip: str, probe: Manifest) -> bool:
    """Stricter than the kubelet, which is left all that is doubtful, such as a redirect."""
    if not (check := probe.get("httpGet") or probe.get("tcpSocket")):
        return False
    with suppress(OSError), socket.create_connection((ip, check["port"]), TIMEOUT_S) as connection:
        if "tcpSocket" in probe:
            return _is_the_app(connection)
        target, host = quote(check["path"], safe="/?&=%:;,+@"), f"[{ip}]" if ":" in ip else ip
        head = f"GET {target} HTTP/1.1\r\nHost: {host}:{check['port']}\r\nUser-Agent: kube-probe/kimo\r\n"
        connection.sendall(f"{head}Accept: */*\r\nConnection: close\r\n\r\n".encode())
        answer = connection.recv(2**16)
        with suppress(OSError):
            connection.settimeout(HANG_UP_S)
            connection.recv(2**16)  # Apps log an error if their answer is cut off.
        return answer.startswith((b"HTTP/1.0 2", b"HTTP/1.1 2"))
    return False


def _is_the_app(connection: socket.socket) -> bool:
    """A proxy on the way may accept for an app that is not there. It then hangs up first, or resets."""
    connection.settimeout(HANG_UP_S)
    with suppress(TimeoutError):
        return bool(connection.recv(2**16))
    connection.settimeout(TIMEOUT_S)
    connection.shutdown(socket.SHUT_WR)
    connection.recv(2**16)
    return True
