"""Decides where each request goes, and holds it until it can."""

from __future__ import annotations

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING
from urllib.parse import parse_qs

from django.conf import settings

from environments.gateway import access, limits, pages, targets
from environments.gateway.access import Admission
from environments.gateway.cache import LiveCache
from environments.gateway.exchange import Exchange
from environments.gateway.pages import Page
from environments.gateway.ramp import Ramp
from environments.gateway.targets import Target, Tunnel
from environments.gateway.upstream import Pools, Upstream
from environments.workloads import addresses, hosts, logins
from environments.workloads.routing import RouteState
from kimo.core.db.connections import in_thread
from kimo.core.errors import KimoError, NotFound, NotReady, Unauthenticated, Unavailable
from kimo.core.observability import logs

if TYPE_CHECKING:
    from environments.gateway.server import Gateway

WEB = "web"
OWN_PATHS = b"/.kimo/"
PROBE_PATH = OWN_PATHS + b"healthz"
MOST_ATTEMPTS = 4
LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")

log = logging.getLogger(__name__)


@lru_cache(4096)
def label_of(host: bytes) -> str | None:
    """The workload's part of a Host header, or None if it names Kimo itself."""
    name = host.decode().lower().partition(":")[0].rstrip(".")
    label, _, domain = name.partition(".")
    if workload_host := hosts.behind_port_number(label):
        label = targets.ANY_PORT + addresses.PORT_SEPARATOR + workload_host
    return label if domain == settings.DOMAIN and name != settings.PUBLIC_URL.hostname else None


class Dispatcher:
    def __init__(self, gateway: Gateway) -> None:
        self.gateway, self.activity, self.pools = gateway, gateway.activity, Pools()
        # Apart, so that calls which wait for a slow runtime cannot keep the caches from being read.
        readers, self._actors = ThreadPoolExecutor(2, "read"), ThreadPoolExecutor(4, "act")
        self.routes: LiveCache[Target] = LiveCache(
            partial(in_thread, readers, targets.load), lambda target: (target.id, target.project)
        )
        self.credentials = LiveCache(
            partial(in_thread, readers, access.load_scopes), lambda scope: (scope.actor,)
        )
        self._ramp = Ramp()
        self._held: Counter[str] = Counter()
        self._calls: dict[tuple[object, str], asyncio.Future[object]] = {}

    def dispatch(self, exchange: Exchange) -> None:
        """The fast path, which waits for nothing. Whatever it cannot settle goes to a task."""
        label = label_of(exchange.request.host)
        if label is None:
            if exchange.request.url != PROBE_PATH and (upstream := self.pools.take(WEB, exchange)):
                return exchange.attach(upstream, None)
        elif (target := self._admit_from_cache(exchange, label)) and (
            upstream := self.pools.take(target.pod, exchange)
        ):
            return exchange.attach(upstream, target)
        return self._later(exchange, self._forward)

    def recover(self, exchange: Exchange, *, reused: bool) -> None:
        """The upstream hung up without an answer."""
        self._later(exchange, partial(self._after_loss, reused=reused))

    def _admit_from_cache(self, exchange: Exchange, label: str) -> Target | None:
        route, credential = self.routes.peek(label), None
        if not (route and (target := route.value)) or exchange.request.url.startswith(OWN_PATHS):
            return None
        try:
            if not target.public:
                credential = self.credentials.peek(access.credential_of(exchange.request, target) or "")
            self._admit(exchange, Admission(route, credential))
        except KimoError:
            return None
        return (
            target if not exchange.timer or self.activity.can_wait(exchange.timer, self.gateway.now) else None
        )

    def _admit(self, exchange: Exchange, admission: Admission) -> Target:
        target = admission.check()
        exchange.admission = admission
        request = exchange.request
        is_quiet = (target.quiet_paths and request.path in target.quiet_paths) or (
            target.reports_idleness and request.is_background_read
        )
        exchange.timer = None if is_quiet else target.timer
        return target

    def _later(self, exchange: Exchange, handle: Callable[[Exchange], Awaitable[Page | None]]) -> None:
        async def run() -> None:
            try:
                page = await handle(exchange)
            except KimoError as error:
                page = pages.refusal(error, as_html=exchange.request.is_from_browser)
            except Exception:
                log.exception("A request failed")
                page = pages.refusal(limits.BadGateway("The gateway failed. Its log says why."))
            exchange.answer(page) if page else exchange.client.advance()

        with logs.about(request_id=exchange.request.id):
            exchange.task = asyncio.create_task(run())

    async def _forward(self, exchange: Exchange) -> Page | None:
        request, label = exchange.request, label_of(exchange.request.host)
        if label is None and request.url == PROBE_PATH:
            return (
                pages.refusal(Unavailable("The gateway is stopping."))
                if self.gateway.is_stopping
                else Page(200)
            )
        if label is None:
            await self._to_web(exchange)
            return None
        route = await self.routes.get(label)
        if not (route and (target := route.value)):
            raise NotFound(access.NO_SUCH_HOST)
        if target.routing.has_logins and request.path == logins.PATH and request.method == b"GET":
            return await self._log_in(target, _parameter(request.url, "token"))
        name = None if target.public else access.credential_of(request, target)
        admission = Admission(route, await self.credentials.get(name) if name else None)
        self._admit(exchange, admission)
        if (retry := target.routing.retry) and request.path == pages.RETRY_PATH and request.method == b"POST":
            return await self._retry(retry, exchange, admission, label)
        if exchange.timer and not self.activity.can_wait(exchange.timer, self.gateway.now):
            await self.activity.write_now(exchange.timer)
        return await self._to_workload(exchange, admission, label)

    async def _to_web(self, exchange: Exchange) -> None:
        try:
            exchange.attach(await self.pools.connect(WEB, settings.WEB_ADDRESS), None)
        except OSError:
            raise Unavailable("Kimo's web process cannot be reached.") from None

    async def _to_workload(self, exchange: Exchange, admission: Admission, label: str) -> Page | None:
        deadline, refused_since, was_held = self.gateway.now + limits.HOLD_S, None, False
        while True:
            if was_held and (pod := admission.check().pod):
                await self._ramp.wait_for_turn(pod, exchange)
            if not admission.route.fresh:
                await self.routes.reread(label)
            target = admission.check()
            if upstream := await self._connect(exchange, target, admission):
                exchange.attach(upstream, target)
                return None
            was_held = True
            with self._holding(target):
                if target.pod:
                    refused_since = refused_since or self.gateway.now
                    if self.gateway.now - refused_since > limits.REFUSED_S:
                        raise limits.BadGateway("The app does not accept connections on this port.")
                    if not isinstance(target.pod.address, Tunnel):  # There, a closed port is no news.
                        await self._report_failure(target, label)
                else:
                    refused_since = None
                    may_wake = exchange.timer and target.state != RouteState.FAILED
                    if may_wake and await self._once(targets.wake, target):
                        await self.routes.reread(label)
                now = admission.check()
                if not now.pod and (page := self._give_up(exchange, now, deadline)):
                    return page
                if now.pod == target.pod:
                    await admission.route.changed(0.25 if now.pod else 1)

    async def _connect(self, exchange: Exchange, target: Target, admission: Admission) -> Upstream | None:
        if not target.pod:
            return None
        try:
            upstream = await self._open(exchange, target.pod)
        except (OSError, KimoError):
            return None
        if admission.route.value and admission.route.value.pod == target.pod:
            return upstream
        upstream.discard()  # The address may have gone to another pod in the meantime.
        return None

    async def _open(self, exchange: Exchange, pod: targets.Pod) -> Upstream:
        if not isinstance(pod.address, Tunnel):
            return await self.pools.connect(pod, pod.address)
        key = (pod, port := int(exchange.request.host.partition(b"-")[0]))
        return self.pools.take(key, exchange) or await self.pools.connect(key, await pod.address.reach(port))

    def _give_up(self, exchange: Exchange, target: Target, deadline: float) -> Page | None:
        is_quiet = target.timer and not exchange.timer
        if exchange.request.is_from_browser and not is_quiet:
            return pages.waiting(target, exchange.request.url.decode("latin-1"))
        if target.state == RouteState.FAILED:
            return pages.refusal(limits.Failed(f"{target.reason}. Mend that, then retry the environment."))
        if target.state in (RouteState.UNHEALTHY, RouteState.PAUSED):
            return pages.refusal(NotReady(f"{target.reason}."))
        if is_quiet:
            return pages.refusal(
                NotReady(f"The {target.kind} is {target.state}, and this path does not wake it.")
            )
        if self.gateway.now > deadline:
            return pages.refusal(NotReady(f"The {target.kind} is not ready yet. {target.reason}."))
        return None

    async def _after_loss(self, exchange: Exchange, *, reused: bool) -> Page | None:
        """Send again only what is safe to repeat, and only if an old connection or pod was at fault."""
        target, label = exchange.sent_to, label_of(exchange.request.host)
        can_repeat = exchange.request.replayable and exchange.attempts < MOST_ATTEMPTS
        if target and label and exchange.admission and not (reused and can_repeat):
            await self._report_failure(target, label)
            reused = exchange.admission.check().pod != target.pod
        if reused and can_repeat:
            return await self._forward(exchange)
        raise limits.BadGateway("The app closed the connection without a valid answer.")

    async def _report_failure(self, target: Target, label: str) -> None:
        await self._once(targets.report_failure, target)
        await self.routes.reread(label)

    async def _log_in(self, target: Target, token: str) -> Page:
        if actor := await in_thread(self._actors, logins.redeem, target.id, token):
            return pages.redirect("/", **{"Set-Cookie": access.login_cookie(target, actor)})
        raise Unauthenticated("This login link has been used or has expired. Ask for a new one.")

    async def _retry(
        self, retry: Callable[[str, str], None], exchange: Exchange, admission: Admission, label: str
    ) -> Page:
        access.check_origin(exchange.request)
        scope = admission.credential and admission.credential.value
        await in_thread(self._actors, retry, admission.check().id, scope.actor if scope else "visitor")
        await self.routes.reread(label)
        back = _parameter(exchange.request.url, "next")
        return pages.redirect(back if LOCAL_PATH.fullmatch(back) else "/")

    async def _once(self, call: Callable[[Target], object], target: Target) -> object:
        """A crowd shares one call. This saves work and decides nothing: the database does that."""
        key = (call, target.id)
        if key not in self._calls:
            self._calls[key] = asyncio.ensure_future(in_thread(self._actors, call, target))
            self._calls[key].add_done_callback(
                lambda done: (self._calls.pop(key), done.cancelled() or done.exception())
            )
        return await asyncio.shield(self._calls[key])

    @contextmanager
    def _holding(self, target: Target) -> Iterator[None]:
        is_full = self._held[""] >= limits.MAX_HELD
        most = limits.ALWAYS_HELD_PER_WORKLOAD if is_full else limits.MAX_HELD_PER_WORKLOAD
        if self._held[target.id] >= most:
            raise limits.Crowded("Too many requests are waiting for environments to start.")
        self._held.update([target.id, ""])
        try:
            yield
        finally:
            self._held -= Counter([target.id, ""])


def _parameter(url: bytes, name: str) -> str:
    return parse_qs(url.partition(b"?")[2].decode("latin-1")).get(name, [""])[0]
