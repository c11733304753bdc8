"""Holds back a starting pod until its command has made the template's `ready_file`."""

import asyncio
from urllib.parse import quote

from environments.controller import guests
from environments.runtime.pod import Pod
from kimo.core.errors import KimoError


def start_guest_and_check(pod: Pod, ready_file: str | None) -> guests.Contact:
    """Return the contact of the pod's guest, as `guests.start` does, if any `ready_file` exists.

    Raises GuestNotReady until it does.
    """
    if not ready_file:
        return guests.start(pod)
    contact = guests.start(pod, known=guests.address_in(pod))
    guest = guests.get_client(pod.ref, contact)
    with guests.circuit_breaker.guard(pod):
        try:
            asyncio.run(asyncio.wait_for(guest.inspect(quote(ready_file)), guests.PROBE_TIMEOUT_S))
        except (KimoError, TimeoutError):
            raise guests.GuestNotReady(f"Its command has not made {ready_file} yet") from None
    return contact
