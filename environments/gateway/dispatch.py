"""Decides where each request goes, and holds the request until its workload can take it."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from django.conf import settings

from environments.controller.live_pods import live_pods
from environments.gateway import access, limits, responses, targets, visitors
from environments.gateway.access import Admission
from environments.gateway.cache import LiveCache
from environments.gateway.exchange import Exchange
from environments.gateway.origins import parse_label
from environments.gateway.responses import GatewayResponse
from environments.gateway.state import GatewayState
from environments.gateway.targets import PodEndpoint, RouteTarget, Tunnel
from environments.gateway.throttle import ReleaseThrottle
from environments.gateway.upstream import UpstreamConnection, UpstreamPool
from environments.gateway.visitors import Visitors
from environments.workloads import logins
from environments.workloads.routing import RouteState
from kimo.core.db.connections import in_thread
from kimo.core.errors import KimoError, NotFound, NotReady, Unavailable
from kimo.core.observability import logs
from kimo.core.scheduling.fairness import FairExecutor, current_tenant

WEB = "web"
RESERVED_PREFIX = b"/.kimo/"
PROBE_PATH = RESERVED_PREFIX + b"healthz"
MAX_ATTEMPTS = 4
# A slow-path handler returns the gateway's own response, or None once it has forwarded the request.
Handler = Callable[[Exchange], Awaitable[GatewayResponse | None]]

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, state: GatewayState) -> None:
        self.state, self.activity, self.pool = state, state.activity, UpstreamPool()
        # There are two executors, so that calls which wait for a slow runtime cannot starve the caches.
        readers, self._writers = FairExecutor(2, "read"), FairExecutor(4, "write")
        self.routes: LiveCache[RouteTarget] = LiveCache(
            partial(in_thread, readers, targets.load), lambda target: (target.id, target.project)
        )
        self.visitors = Visitors(readers, self._writers)
        self.credentials = self.visitors.credentials
        self._throttle = ReleaseThrottle()
        self._held: Counter[str] = Counter()
        self._shared_calls: dict[tuple[object, ...], asyncio.Future[object]] = {}

    def invalidate(self, subject: str) -> None:
        """Mark as stale the cached routes and credentials that depend on the object with this id."""
        self.routes.invalidate(subject)
        self.credentials.invalidate(subject)

    def dispatch(self, exchange: Exchange) -> None:
        """Send the request on its way: now, or in its tenant's next turn if this one is used up."""
        if (label := parse_label(exchange.request.host)) is None:
            exchange.tenant = exchange.request.managed.get(b"authorization") or exchange.client.peer
        else:
            route = self.routes.get_fresh(label)
            exchange.tenant = route.value.organization if route and route.value else label
        if self.state.turns.take(exchange.tenant):
            self._route(exchange, label)
        else:
            self.state.turns.defer(exchange.tenant, partial(self._route_later, exchange, label))

    def _route_later(self, exchange: Exchange, label: str | None) -> None:
        if not exchange.client.closing:
            self._route(exchange, label)
            exchange.client.advance()

    def _route(self, exchange: Exchange, label: str | None) -> None:
        """Forward the request at once if the caches and the pool allow (the fast path), or start a task."""
        if label is None:
            if exchange.request.url != PROBE_PATH and (upstream := self.pool.pop_idle(WEB, exchange)):
                return exchange.attach(upstream, None)
        elif (target := self._admit_from_cache(exchange, label)) and (
            upstream := self.pool.pop_idle(target.pod, exchange)
        ):
            return exchange.attach(upstream, target)
        return self._start_task(exchange, self._handle)

    def retry_or_fail(self, exchange: Exchange, *, reused: bool) -> None:
        """Start a task that resends a request whose upstream closed with no response, or answers 502."""
        self._start_task(exchange, partial(self._resend_if_safe, reused=reused))

    def _admit_from_cache(self, exchange: Exchange, label: str) -> RouteTarget | None:
        """Admit the request from fresh cache entries and return its target, or None for the slow path."""
        route, credential = self.routes.get_fresh(label), None
        if not (route and (target := route.value)) or exchange.request.url.startswith(RESERVED_PREFIX):
            return None
        try:
            if not target.public:
                name = access.read_credential(exchange.request, target)
                credential = self.credentials.get_fresh(name or "")
                if credential and self.visitors.is_unrecorded_staff(credential.value, target):
                    return None
            self._admit(exchange, Admission(route, credential))
        except KimoError:
            return None
        if exchange.timer and not self.activity.can_defer(exchange.timer, self.state.now):
            return None
        return target

    def _admit(self, exchange: Exchange, admission: Admission) -> None:
        """Check access, and give the exchange its admission and, if it counts as activity, its idle timer."""
        target = admission.check()
        exchange.admission = admission
        request = exchange.request
        is_quiet = (target.quiet_paths and request.path in target.quiet_paths) or (
            target.reports_idleness and request.is_background_read
        )
        exchange.timer = None if is_quiet else target.timer

    def _start_task(self, exchange: Exchange, handler: Handler) -> None:
        """Run the handler as the exchange's task, and send the response or error that comes of it."""

        async def run_handler() -> None:
            try:
                response = await handler(exchange)
            except KimoError as error:
                response = responses.render_error(error, as_html=exchange.request.is_from_browser)
            except Exception:
                log.exception("A request failed")
                response = responses.render_error(limits.BadGateway("The gateway failed. Its log says why."))
            if response:
                exchange.respond(response)
            else:
                exchange.client.advance()

        with logs.context(request_id=exchange.request.id):
            exchange.task = asyncio.create_task(run_handler())

    async def _handle(self, exchange: Exchange) -> GatewayResponse | None:
        """Route and admit a request on the slow path. Returns a response, or None once forwarded."""
        request, label = exchange.request, parse_label(exchange.request.host)
        if label is None:
            return await self._handle_own_host(exchange)
        route = await self.routes.get(label)
        if not (route and (target := route.value)):
            raise NotFound(access.NO_SUCH_HOST)
        exchange.tenant = target.organization
        current_tenant.set(target.organization)
        if target.routing.has_logins and request.path == logins.PATH and request.method == b"GET":
            return await self.visitors.follow_link(request, target)
        admission = Admission(route, None if target.public else await self.visitors.identify(request, target))
        if not (target.public or admission.scope) and (answer := visitors.answer_anonymous(request, target)):
            return answer
        self._admit(exchange, admission)
        if admission.scope and self.visitors.is_unrecorded_staff(admission.scope, target):
            await self.visitors.record_staff_entry(admission.scope, target)
        if target.routing.retry and request.path == responses.RETRY_PATH and request.method == b"POST":
            return await self._retry_workload(exchange, admission, label)
        if exchange.timer and not self.activity.can_defer(exchange.timer, self.state.now):
            await self.activity.extend_now(exchange.timer)
        return await self._forward_when_ready(exchange, admission, label)

    async def _handle_own_host(self, exchange: Exchange) -> GatewayResponse | None:
        """Return the response to a health probe, or forward any other request to web and return None."""
        if exchange.request.url == PROBE_PATH:
            if self.state.is_stopping:
                return responses.render_error(Unavailable("The gateway is stopping."))
            return GatewayResponse(200)
        try:
            exchange.attach(await self.pool.connect(WEB, settings.WEB_ADDRESS), None)
        except OSError:
            raise Unavailable("Kimo's web process cannot be reached.") from None
        return None

    async def _forward_when_ready(
        self, exchange: Exchange, admission: Admission, label: str
    ) -> GatewayResponse | None:
        """Wake the workload if need be, hold the request until its pod accepts a connection, and forward it.

        Returns None once that is done, or else the response for a request that cannot wait. Raises a
        KimoError if access lapses, too many requests are held, or the pod keeps refusing connections.
        """
        deadline, refused_since, was_held = self.state.now + limits.HOLD_TIMEOUT_S, None, False
        while True:
            if was_held and (pod := admission.check().pod):
                await self._throttle.acquire(pod, exchange)
            if not admission.route.fresh:
                await self.routes.reload(label)
            target = admission.check()
            if target.pod and (upstream := await self._try_connect(exchange, target.pod, admission)):
                exchange.attach(upstream, target)
                return None
            was_held = True
            with self._count_as_held(target):
                if target.pod:
                    refused_since = refused_since or self.state.now
                    if self.state.now - refused_since > limits.REFUSED_TIMEOUT_S:
                        raise limits.BadGateway("The app does not accept connections on this port.")
                    if not isinstance(target.pod.address, Tunnel):  # A port chosen by number may be closed.
                        await self._report_failure(target, label)
                else:
                    refused_since = None
                    may_wake = exchange.timer and target.state != RouteState.FAILED
                    if may_wake and await self._share_call(targets.wake, target):
                        await self.routes.reload(label)
                latest = admission.check()
                if not latest.pod and (response := await self._render_not_ready(exchange, latest, deadline)):
                    return response
                if latest.pod == target.pod:
                    await admission.route.wait_for_change(0.25 if latest.pod else 1)

    async def _try_connect(
        self, exchange: Exchange, pod: PodEndpoint, admission: Admission
    ) -> UpstreamConnection | None:
        """Return a connection to the pod, or None if connecting fails or the pod has left its address."""
        try:
            upstream = await self._connect(exchange, pod)
        except (OSError, KimoError):
            return None
        with ExitStack() as unless_confirmed:  # Until then, the peer may be another pod.
            unless_confirmed.callback(upstream.abort)
            if (target := admission.route.value) and target.pod == pod and await self._is_live(target, pod):
                unless_confirmed.pop_all()
                return None if upstream.transport.is_closing() else upstream
        return None

    async def _is_live(self, target: RouteTarget, pod: PodEndpoint) -> bool:
        """Return whether the target's pod is still at its address, by the watch or else by the runtime."""
        return live_pods.is_known(pod.routed_address) or bool(
            await self._share_call(targets.has_live_pod, target)
        )

    async def _connect(self, exchange: Exchange, pod: PodEndpoint) -> UpstreamConnection:
        """Connect to the pod. For a host that begins with a port number, try the pool first."""
        if not isinstance(pod.address, Tunnel):
            return await self.pool.connect(pod, pod.address)
        port = int(exchange.request.host.partition(b"-")[0])
        if upstream := self.pool.pop_idle((pod, port), exchange):
            return upstream
        return await self.pool.connect((pod, port), await pod.address.open(port))

    async def _render_not_ready(
        self, exchange: Exchange, target: RouteTarget, deadline: float
    ) -> GatewayResponse | None:
        """Return the waiting page or the error for a target with no pod, or None to go on holding."""
        is_quiet = target.timer and not exchange.timer
        if exchange.request.is_from_browser and not is_quiet:
            with_logs = not target.public or await self.visitors.has_access(exchange.request, target)
            return responses.render_waiting_page(
                target, exchange.request.url.decode("latin-1"), with_logs=with_logs
            )
        if target.state == RouteState.FAILED:
            return responses.render_error(limits.TargetFailed(target.kind, target.reason))
        if target.state in (RouteState.UNHEALTHY, RouteState.PAUSED):
            message = f"{target.reason}."
        elif is_quiet:
            message = f"The {target.kind} is {target.state}, and this path does not wake it."
        elif self.state.now > deadline:
            message = f"The {target.kind} is not ready yet. {target.reason}."
        else:
            return None
        return responses.render_error(NotReady(message))

    async def _resend_if_safe(self, exchange: Exchange, *, reused: bool) -> GatewayResponse | None:
        """Handle a replayable request again if a reused connection or a replaced pod lost it.

        Raises BadGateway otherwise. The failure is reported first, unless the request is simply resent.
        """
        target, label = exchange.forwarded_to, parse_label(exchange.request.host)
        can_resend = exchange.request.replayable and exchange.attempts < MAX_ATTEMPTS
        was_stale = reused
        if target and label and exchange.admission and not (reused and can_resend):
            await self._report_failure(target, label)
            was_stale = exchange.admission.check().pod != target.pod
        if was_stale and can_resend:
            return await self._handle(exchange)
        raise limits.BadGateway("The app closed the connection without a valid answer.")

    async def _report_failure(self, target: RouteTarget, label: str) -> None:
        """Reconcile a workload whose pod has failed a request, and reload its route."""
        await self._share_call(targets.report_failure, target)
        await self.routes.reload(label)

    async def _retry_workload(self, exchange: Exchange, admission: Admission, label: str) -> GatewayResponse:
        """Start a failed workload again for the Retry button, and redirect to `next` if that is local."""
        target = admission.check()
        access.check_origin(exchange.request, target)
        assert target.routing.retry
        scope = admission.scope
        await in_thread(self._writers, target.routing.retry, target.id, scope.actor if scope else "visitor")
        await self.routes.reload(label)
        return responses.redirect(visitors.read_next_path(exchange.request))

    async def _share_call(self, function: Callable[[RouteTarget], object], target: RouteTarget) -> object:
        """Return `function(target)`, run in a thread. Concurrent callers for one route share one call.

        This only saves work: the database is what makes a repeated call harmless.
        """
        key = (function, target.id, target.pod and target.pod.routed_address)

        def forget_call(call: asyncio.Future[object]) -> None:
            del self._shared_calls[key]
            if not call.cancelled():
                call.exception()  # If every caller has left, asyncio would log it as never retrieved.

        if key not in self._shared_calls:
            self._shared_calls[key] = asyncio.ensure_future(in_thread(self._writers, function, target))
            self._shared_calls[key].add_done_callback(forget_call)
        return await asyncio.shield(self._shared_calls[key])

    @contextmanager
    def _count_as_held(self, target: RouteTarget) -> Iterator[None]:
        """Count one held request for the block. Raises TooManyWaiting if the target is at its limit."""
        is_full = self._held.total() >= limits.MAX_HELD
        limit = limits.ALWAYS_HELD_PER_WORKLOAD if is_full else limits.MAX_HELD_PER_WORKLOAD
        if self._held[target.id] >= limit:
            raise limits.TooManyWaiting(f"Too many requests are waiting for this {target.kind} to start.")
        self._held[target.id] += 1
        try:
            yield
        finally:
            self._held -= Counter([target.id])  # This also removes a count that reaches zero.
