"""Starting the guest in a pod, and reaching it, in the same way for every kind of workload."""

import asyncio
import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django.conf import settings

from environments.controller import helper_pods, pod_actions
from environments.guest import bundle
from environments.guest.client import Guest
from environments.guest.link import plain
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import PodRef
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.errors import KimoError, NotReady
from kimo.core.models import installation_label

RETRY = timedelta(seconds=0.5)
HELLO_S = 1
LISTENS_WITHIN_S = 3
SUSPECT_FOR_S = 120
SILENT = "The guest does not answer. Something has stopped it, or Kimo cannot reach the pod"
NO_KIT = re.compile(r"no such file|not found", re.IGNORECASE)

# Where a guest listens, and its `boot`. No pod but its own can answer there: see `wire`.
Contact = dict[str, Any]


class GuestNotReady(NotReady):
    """Nothing says that the guest cannot be started."""


class CircuitOpen(GuestNotReady):
    """It has not been asked this time."""


class GuestFailed(KimoError):
    status = 409
    code = "guest_failed"


class CircuitBreaker:
    """Pods whose guests keep this process waiting. However many they are, they share a few of its threads."""

    def __init__(self, threads: int) -> None:
        self._turns, self._lock = threading.Semaphore(threads), threading.Lock()
        self._since: dict[str, float] = {}

    @contextmanager
    def asking(self, pod: Pod) -> Iterator[None]:
        """A pod is suspect once a question has gone unanswered for a while, and until one is answered."""
        began = time.monotonic()
        with self._lock:
            self._since = {uid: at for uid, at in self._since.items() if began - at < SUSPECT_FOR_S}
            is_suspect = began - self._since.setdefault(pod.uid, began) >= HELLO_S
        if is_suspect and not self._turns.acquire(blocking=False):
            raise CircuitOpen(SILENT)
        is_silent = False
        try:
            yield
        except GuestNotReady:
            is_silent = time.monotonic() - began >= HELLO_S
            raise
        finally:
            with self._lock:
                self._since.pop(pod.uid, None)
                self._since |= {pod.uid: began} if is_silent else {}
            if is_suspect:
                self._turns.release()


circuit_breaker = CircuitBreaker(threads=2)


def reach(ref: PodRef, contact: Contact) -> Guest:
    return Guest(contact["host"], contact["port"], bundle.token(ref))


def place_in(pod: Pod) -> Contact:
    return {"host": pod.ip, "port": pod.ports[bundle.PORT.name]}


def start(pod: Pod, *, known: Contact | None = None, alone: bool = False) -> Contact:
    """A guest that already runs is left as it is. For `alone`, see `kit.equip_alone`."""
    with circuit_breaker.asking(pod):
        if known and (boot := probe(reach(pod.ref, known))):
            return {**known, "boot": boot}
        return _execute(pod, alone)


def _execute(pod: Pod, alone: bool) -> Contact:
    if bundle.PORT.name not in pod.ports:
        raise GuestFailed("The pod was made without a guest. Restart it")
    place = place_in(pod)
    inside = {"host": pod.guest_address, "port": bundle.PORT.number} if pod.guest_address else place
    line = json.dumps({**inside, "token": bundle.token(pod.ref), "whole_pod": not pod.shares_pids})
    try:
        outcome = current.workloads().execute(
            pod, bundle.start_command(settings.GUEST_IMAGE, alone=alone), line
        )
        if not (outcome.succeeded or alone) and NO_KIT.search(outcome.output):
            raise _pack_kit()
    except RuntimeUnavailable as outage:
        raise GuestNotReady(outage.message.rstrip(".")) from None
    if not outcome.succeeded:
        raise GuestFailed(f"The guest cannot be started ({plain(outcome.output[-300:])})")
    if boot := probe(reach(pod.ref, place)):
        return {**place, "boot": boot}
    raise GuestNotReady(SILENT)


def probe(guest: Guest | None, patience_s: float = HELLO_S) -> str | None:
    """Its boot, if it answers."""
    return asyncio.run(guest.within(patience_s).boot_if_any()) if guest else None


def reach_helper(pod: Pod) -> Guest:
    """Return the program of a running helper pod, which may need a moment more to listen."""
    guest, deadline = reach(pod.ref, place_in(pod)), time.monotonic() + LISTENS_WITHIN_S
    while not probe(guest) and time.monotonic() < deadline:
        time.sleep(0.03)
    return guest


def _pack_kit() -> GuestNotReady | GuestFailed:
    """The first pod to miss it has it made. So there is no record of it that could be wrong."""
    job = bundle.packing_job(settings.GUEST_IMAGE, installation_label())
    helper = helper_pods.run(job, current.workloads().list(job.ref.owner.id))
    if helper.failed:
        return GuestFailed(f"The guest cannot be installed from KIMO_GUEST_IMAGE. {helper.message}")
    if helper.pod and helper.succeeded:
        pod_actions.delete_and_release(helper.pod)
    return GuestNotReady("The guest is being installed" + (f". {helper.reason}" if helper.is_blocked else ""))


def clean_up_installer(owner_id: str, actor: str) -> None:
    """Delete the helper pod that installs the guest bundle, once it has ended."""
    for pod in current.workloads().list(owner_id):
        if pod.terminating_since or helper_pods.check(pod).succeeded:
            pod_actions.delete_and_release(pod)
