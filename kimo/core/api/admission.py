"""ASGI middleware that queues each request under its tenant, before Django spends anything on it."""

import asyncio
import hashlib
import re
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any

from django.conf import settings
from django.http.cookie import parse_cookie

from kimo.core.api.body_limits import Application, Receive, Send, send_error
from kimo.core.api.client_addresses import get_client_address
from kimo.core.api.slots import Slot, Slots
from kimo.core.errors import KimoError, RateLimited
from kimo.core.scheduling.fairness import current_tenant, working_for

# These two limits hold for each tenant, in each replica of the web process.
MAX_WAITS = 1000
MAX_OPEN_REQUESTS = 4000
MAX_KNOWN_CREDENTIALS = 20_000
CREDENTIAL_HEADERS = (b"authorization", b"x-api-key", b"x-access-token")
UNQUEUED_PATHS = ("/healthz", "/readyz", "/static/")
WAIT_PARAMETER = re.compile(rb"(?:^|&)wait(?:$|&|=(?!0(?:&|$)))")


class Ticket:
    """One request's claim to a slot. It holds one only while synchronous code runs for it."""

    def __init__(self, queue: "RequestQueue", credential: bytes, tenant: str) -> None:
        self.queue, self.credential, self.tenant = queue, credential, tenant
        self.identified_as: str | None = None
        self._slot: Slot | None = None

    async def acquire(self) -> None:
        self._slot = await self.queue.slots.acquire(self.tenant)

    def release(self) -> None:
        """Free the slot, if the request has one, and record whose credential it turned out to have."""
        if slot := self._slot:
            self._slot = None
            self.queue.slots.release(slot)
            self.queue.remember(self.credential, self.identified_as)
            self.tenant = self.identified_as or self.tenant
            current_tenant.set(self.tenant)


_ticket: ContextVar[Ticket] = ContextVar("ticket")


class RequestQueue:
    """Wraps an application. A request's tenant is its credential's organization, or else its address.

    Only a view can authenticate. So the first request with a new credential counts against its address, and
    others with that credential wait to learn the outcome. Made-up credentials thus gain no turns.
    """

    def __init__(self, application: Application) -> None:
        self.application, self.slots = application, Slots()
        self._tenants: OrderedDict[bytes, str | None] = OrderedDict()
        self._first_uses: dict[bytes, asyncio.Event] = {}
        self._open: Counter[tuple[str, str]] = Counter()

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        if scope["path"].startswith(UNQUEUED_PATHS):
            return await self.application(scope, receive, send)
        with ExitStack() as cleanup:
            try:
                await self._admit(scope, cleanup)
            except KimoError as error:
                return await send_error(send, error)
            return await self.application(scope, receive, send)

    def remember(self, credential: bytes, tenant: str | None) -> None:
        """Record a credential's tenant, or None if it has none, and resume the requests that wait to know."""
        self._tenants[credential] = tenant or self._tenants.get(credential)
        self._tenants.move_to_end(credential)
        if len(self._tenants) > MAX_KNOWN_CREDENTIALS:
            self._tenants.popitem(last=False)
        if first_use := self._first_uses.pop(credential, None):
            first_use.set()

    async def _admit(self, scope: dict[str, Any], cleanup: ExitStack) -> None:
        """Wait for a slot. Raises RateLimited past the tenant's limits, or Unavailable if none comes free."""
        credential = _digest_credential(dict(scope["headers"]))
        if first_use := self._first_uses.get(credential):
            await first_use.wait()
        elif credential and credential not in self._tenants:
            self._first_uses[credential] = asyncio.Event()
            cleanup.callback(self.remember, credential, None)
        tenant = (credential and self._tenants.get(credential)) or get_client_address(scope)
        cleanup.enter_context(self._count(tenant, "open requests", MAX_OPEN_REQUESTS))
        if WAIT_PARAMETER.search(scope["query_string"]):
            cleanup.enter_context(self._count(tenant, "requests with ?wait", MAX_WAITS))
        cleanup.enter_context(working_for(tenant))
        _ticket.set(ticket := Ticket(self, credential, tenant))
        await ticket.acquire()
        cleanup.callback(ticket.release)

    @contextmanager
    def _count(self, tenant: str, what: str, limit: int) -> Iterator[None]:
        """Count one of the tenant's requests for the block. Raises RateLimited if it has `limit` already."""
        if self._open[key := (tenant, what)] >= limit:
            raise RateLimited(f"An organization can have {limit} {what} at a time.", 1)
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]


def identify(tenant: str) -> None:
    """Say whose the current request is, once a view has authenticated it."""
    if ticket := _ticket.get(None):
        ticket.identified_as = tenant
        current_tenant.set(tenant)


def release_slot() -> None:
    """Free the current request's slot. Under WSGI there is none to free."""
    if ticket := _ticket.get(None):
        ticket.release()


@asynccontextmanager
async def another_turn() -> AsyncIterator[None]:
    """Hold a slot for the block, for a request that has freed its first. Raises Unavailable without one."""
    if ticket := _ticket.get(None):
        await ticket.acquire()
    try:
        yield
    finally:
        release_slot()


def _digest_credential(headers: dict[bytes, bytes]) -> bytes:
    """Return a digest of whatever the request may authenticate with, or b"" if it has nothing."""
    session = parse_cookie(headers.get(b"cookie", b"").decode("latin-1")).get(
        settings.SESSION_COOKIE_NAME, ""
    )
    parts = [*(headers.get(name, b"") for name in CREDENTIAL_HEADERS), session.encode()]
    return hashlib.sha256(b"\n".join(parts)).digest() if any(parts) else b""
