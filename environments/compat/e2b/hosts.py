"""ASGI middleware that leads the SDK's other addresses to the routes under /e2b/.

Without E2B_SANDBOX_URL, the SDK calls `<port>-<sandbox>.<domain>`, and without E2B_API_URL,
`api.<E2B_DOMAIN>`. A signed URL always has the path /files.
"""

from typing import Any

from django.conf import settings

from environments.compat.e2b.tokens import SANDBOX_HEADER
from environments.workloads import hosts
from kimo.core.api.body_limits import Application, Receive, Send

API_PATH, SANDBOX_PATH = "/e2b", "/e2b/sandbox"
SIGNED_PATH = "/files"


def route_by_host(application: Application) -> Application:
    """Wrap the application so that a request to one of those addresses gets its route's path."""

    async def routed(scope: dict[str, Any], receive: Receive, send: Send) -> None:
        host = dict(scope["headers"]).get(b"host", b"").decode("latin-1")
        name = host.lower().partition(":")[0].rstrip(".")
        label, _, domain = name.partition(".")
        if domain == settings.DOMAIN and (sandbox_id := hosts.strip_service_port(label)):
            header = SANDBOX_HEADER.lower().encode()
            others = [pair for pair in scope["headers"] if pair[0] != header]
            headers = [*others, (header, sandbox_id.encode())]
            scope = scope | {"path": SANDBOX_PATH + scope["path"], "headers": headers}
        elif name == f"api.e2b.{settings.DOMAIN}":
            scope = scope | {"path": API_PATH + scope["path"]}
        elif scope["path"] == SIGNED_PATH:
            scope = scope | {"path": SANDBOX_PATH + SIGNED_PATH}
        await application(scope, receive, send)

    return routed
