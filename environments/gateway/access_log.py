"""The access log. A line names the workload, but not the host or the path, since either may be a secret."""

import time

from environments.gateway.exchange import Exchange
from environments.gateway.state import request_log
from kimo.core.api.client_addresses import resolve_client_address
from kimo.core.observability import logs


def log_exchange(exchange: Exchange) -> None:
    """Log a finished exchange, unless the web process answered it and so has logged it."""
    if exchange.attempts and not exchange.forwarded_to and exchange.response_started:
        return
    request, admission = exchange.request, exchange.admission
    target = exchange.forwarded_to or (admission.route.value if admission else None)
    scope = admission.scope if admission else None
    hops = filter(None, [request.managed.get(b"x-forwarded-for"), exchange.client.peer])
    extra = logs.fields(
        request_id=request.id,
        object_id=target.id if target else None,
        actor=scope.actor if scope else None,
        method=request.method.decode(),
        status=exchange.status,
        duration_ms=round((time.monotonic() - exchange.started_at) * 1000, 1),
        client=resolve_client_address(b",".join(hops).decode("latin-1")),
    )
    request_log.info("%s at the gateway", request.method.decode(), extra=extra)
