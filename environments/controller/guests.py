"""Starts the guest in a pod and connects to it, in the same way for every kind of workload."""

import asyncio
import json
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from django.conf import settings

from environments.controller import guest_starts, helper_pods, pod_actions
from environments.guest import bundle
from environments.guest.channel import Unreachable, sanitize
from environments.guest.client import Guest
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import PodRef
from environments.runtime.workloads import ExecResult, NeedsOperator, RuntimeUnavailable, SpecRejected
from kimo.core.errors import KimoError, NotReady
from kimo.core.models import installation_label

T = TypeVar("T")
RETRY_AFTER = timedelta(seconds=0.5)
PROBE_TIMEOUT_S = 1
LISTEN_TIMEOUT_S = 3
SUSPECT_FOR_S = 120
# A debug container cannot be removed from its pod, so their number is limited.
MAX_PACK_ATTEMPTS = 3
MADE_WITHOUT_GUEST = "The pod was made without a guest. Restart it"
NO_ANSWER = "The guest does not answer. Something has stopped it, or Kimo cannot reach the pod"
STILL_STARTING = "The guest is starting"
BUNDLE_MISSING = re.compile(r"no such file|not found", re.IGNORECASE)

# A guest's `host` and `port`, and its boot id as `boot`. The protocol keeps other pods from answering there.
Contact = dict[str, Any]


class GuestNotReady(NotReady):
    """The guest does not answer yet, but a later attempt may succeed."""


class CircuitOpen(GuestNotReady):
    """The guest was not called, because other silent guests occupy all the threads allowed for them."""


class GuestFailed(KimoError):
    status = 409
    code = "guest_failed"


class CircuitBreaker:
    """Limits the threads that pods with silent guests can occupy, however many such pods there are."""

    def __init__(self, threads: int) -> None:
        self._slots, self._lock = threading.Semaphore(threads), threading.Lock()
        self._since: dict[str, float] = {}

    @contextmanager
    def guard(self, pod: Pod) -> Iterator[None]:
        """Wrap a call to the pod's guest. Raises CircuitOpen if the pod is suspect and no slot is free.

        A pod is suspect once a call has gone unanswered for `PROBE_TIMEOUT_S`, and until one is answered.
        """
        began = time.monotonic()
        with self._lock:
            self._since = {uid: at for uid, at in self._since.items() if began - at < SUSPECT_FOR_S}
            is_suspect = began - self._since.setdefault(pod.uid, began) >= PROBE_TIMEOUT_S
        if is_suspect and not self._slots.acquire(blocking=False):
            raise CircuitOpen(NO_ANSWER)
        is_silent = False
        try:
            yield
        except GuestNotReady:
            is_silent = time.monotonic() - began >= PROBE_TIMEOUT_S
            raise
        finally:
            with self._lock:
                self._since.pop(pod.uid, None)
                if is_silent:
                    self._since[pod.uid] = began
            if is_suspect:
                self._slots.release()


circuit_breaker = CircuitBreaker(threads=2)


def get_client(ref: PodRef, contact: Contact) -> Guest:
    """Return a client for the guest at `contact`, with the pod's token. No connection is made yet."""
    old_tokens = tuple(bundle.derive_token(ref, key) for key in settings.SECRET_KEY_FALLBACKS)
    return Guest(contact["host"], contact["port"], bundle.derive_token(ref), old_tokens=old_tokens)


def address_in(pod: Pod) -> Contact:
    """Return the host and the port at which the pod's guest listens."""
    return {"host": pod.ip, "port": pod.ports[bundle.PORT.name]}


def start(pod: Pod, *, known: Contact | None = None, standalone: bool = False) -> Contact:
    """Return the contact of the pod's guest, started unless it runs. Raises GuestNotReady or GuestFailed.

    The address in `known` is tried first. `standalone` means that the pod has its own guest bundle.
    """
    with circuit_breaker.guard(pod):
        if known and (boot := probe(get_client(pod.ref, known))):
            return {**known, "boot": boot}
        return _execute(pod, standalone)


def _execute(pod: Pod, standalone: bool) -> Contact:
    """Start the guest by an exec in the pod and return its contact. Raises GuestNotReady or GuestFailed.

    While an earlier exec may be under way, this only asks whether that one's guest answers yet.
    """
    if bundle.PORT.name not in pod.ports:
        raise GuestFailed(MADE_WITHOUT_GUEST)
    try:
        command = _prepare_command(pod, standalone)
        if has_claim := guest_starts.claim(pod):
            outcome = _run_claimed(pod, command)
            has_own_bundle = standalone or pod.allows_debugging
            if not (outcome.succeeded or has_own_bundle) and BUNDLE_MISSING.search(outcome.output):
                raise _install_bundle()
            if not outcome.succeeded:
                raise GuestFailed(f"The guest cannot be started ({sanitize(outcome.output[-300:])})")
    except RuntimeUnavailable as outage:
        raise GuestNotReady(outage.message.rstrip(".")) from None
    if boot := probe(get_client(pod.ref, address := address_in(pod))):
        return {**address, "boot": boot}
    raise GuestNotReady(NO_ANSWER if has_claim else STILL_STARTING)


def _prepare_command(pod: Pod, standalone: bool) -> list[str]:
    """Return the argv that starts the pod's guest. Raises as `_require_debug_bundle` does."""
    if pod.allows_debugging:
        _require_debug_bundle(pod)
        return bundle.debug_start_command(settings.GUEST_IMAGE)
    return bundle.start_command(settings.GUEST_IMAGE, standalone=standalone)


def _run_claimed(pod: Pod, command: list[str]) -> ExecResult:
    """Run the guest's command, and release the claim on its start. With no result, back off and raise.

    The command is left out if another reconcile has just run it, and that guest answers.
    """
    if guest_starts.has_succeeded(pod) and probe(get_client(pod.ref, address_in(pod))):
        guest_starts.release(pod)
        return ExecResult(succeeded=True, output="")
    inside = {"host": pod.guest_address, "port": bundle.PORT.number} if pod.guest_address else address_in(pod)
    trusts_workspace = pod.allows_exec or not pod.allows_debugging
    options = {"whole_pod": not pod.shares_pids, "trusts_workspace": trusts_workspace}
    line, began = json.dumps({**inside, "token": bundle.derive_token(pod.ref), **options}), time.monotonic()
    try:
        outcome = current.workloads().execute(pod, command, line)
    except RuntimeUnavailable:
        guest_starts.back_off(pod, time.monotonic() - began)
        raise
    guest_starts.release(pod, succeeded=outcome.succeeded)
    return outcome


def probe(guest: Guest | None, timeout_s: float = PROBE_TIMEOUT_S) -> str | None:
    """Return the guest's boot id, or None if there is no guest or it does not answer in time."""
    return asyncio.run(guest.with_timeout(timeout_s).probe_boot_id()) if guest else None


def wait_for_helper(pod: Pod) -> Guest:
    """Return a client for a running helper pod, after waiting a few seconds at most for it to listen."""
    guest = get_client(pod.ref, address_in(pod))
    asyncio.run(is_listening(guest))
    return guest


async def is_listening(helper: Guest, timeout_s: float = LISTEN_TIMEOUT_S) -> bool:
    """Return whether the helper pod answers within about `timeout_s`."""
    with suppress(KimoError):
        return bool(await retry_until_listening(helper.with_timeout(PROBE_TIMEOUT_S).hello, timeout_s))
    return False


async def retry_until_listening(call: Callable[[], Awaitable[T]], timeout_s: float = LISTEN_TIMEOUT_S) -> T:
    """Return the result of a call to a pod, retrying for `timeout_s`: a pod runs before it listens."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return await call()
        except Unreachable:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(0.03)


def _require_debug_bundle(pod: Pod) -> None:
    """Return if a debug container has packed the guest's bundle in the pod, and otherwise have one do so.

    Raises GuestNotReady while that is under way, and GuestFailed if it is refused or all attempts fail.
    """
    errors = {each.name: each.error for each in pod.debug_containers}
    packers = [bundle.debug_packer(settings.GUEST_IMAGE, attempt) for attempt in range(MAX_PACK_ATTEMPTS)]
    if any(errors.get(packer.name) == "" for packer in packers):
        return
    if not (packer := next((each for each in packers if not errors.get(each.name)), None)):
        cause = sanitize(errors[packers[-1].name] or "")
        raise GuestFailed(f"The guest cannot be installed from KIMO_GUEST_IMAGE. {cause}")
    if packer.name not in errors:
        try:
            current.workloads().add_debug_container(pod, packer)
        except (NeedsOperator, SpecRejected) as error:
            raise GuestFailed(f"The guest cannot be installed. {error.message.rstrip('.')}") from None
    raise GuestNotReady("The guest is being installed")


def _install_bundle() -> GuestNotReady | GuestFailed:
    """Run the helper pod that installs the guest bundle, and return the error to raise meanwhile.

    Any pod that finds the bundle missing causes this, so there is no record of it that could be wrong.
    """
    job = bundle.installer_pod_spec(settings.GUEST_IMAGE, installation_label())
    helper = helper_pods.run(job, current.workloads().list(job.ref.owner.id))
    if helper.failed:
        return GuestFailed(f"The guest cannot be installed from KIMO_GUEST_IMAGE. {helper.message}")
    if helper.pod and helper.succeeded:
        pod_actions.delete_and_release(helper.pod)
    return GuestNotReady("The guest is being installed" + (f". {helper.reason}" if helper.is_blocked else ""))


def clean_up_installer(owner_id: str, actor: str) -> None:
    """Delete the helper pod that installs the guest bundle, once it has succeeded or is terminating."""
    for pod in current.workloads().list(owner_id):
        if pod.terminating_since or helper_pods.check(pod).succeeded:
            pod_actions.delete_and_release(pod)
