"""A line for each request that web does not answer.

It names the workload, and neither the host nor the path: an instance's host is a secret, and a path may be.
"""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING

from kimo.core.api.client_addresses import address_among
from kimo.core.observability import logs

if TYPE_CHECKING:
    from environments.gateway.exchange import Exchange

log = logging.getLogger("kimo.request")


def write(exchange: Exchange) -> None:
    if exchange.attempts and not exchange.sent_to and exchange.answering:
        return
    request, admission = exchange.request, exchange.admission
    target = exchange.sent_to or (admission and admission.route.value)
    scope = admission and admission.credential and admission.credential.value
    hops = filter(None, [request.aside.get(b"x-forwarded-for"), exchange.client.peer])
    facts = logs.fields(
        request_id=request.id,
        object_id=target and target.id,
        actor=scope and scope.actor,
        method=request.method.decode(),
        status=exchange.status,
        duration_ms=round((time.monotonic() - exchange.began) * 1000, 1),
        client=address_among(b",".join(hops).decode("latin-1")),
    )
    log.info("%s at the gateway", request.method.decode(), extra=facts)
