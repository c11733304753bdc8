"""The gateway's own responses: JSON for programs, and HTML for browsers."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from django.template.loader import render_to_string

from environments.gateway.request import Request
from environments.gateway.targets import RouteTarget
from environments.workloads.routing import RouteState
from kimo.core.errors import KimoError

RETRY_PATH = "/.kimo/retry"
HEADLINES = {
    RouteState.FAILED: "could not start",
    RouteState.UNHEALTHY: "is down",
    RouteState.PAUSED: "is paused",
}
HTML_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
}


@dataclass(frozen=True)
class GatewayResponse:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    cookies: Sequence[str] = ()

    def encode(self, *, keep_alive: bool, head_only: bool = False) -> bytes:
        headers = {"Cache-Control": "no-store", "Content-Length": len(self.body), **self.headers}
        if not keep_alive:
            headers["Connection"] = "close"
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        lines += "".join(f"Set-Cookie: {cookie}\r\n" for cookie in self.cookies)
        head = f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}\r\n{lines}\r\n"
        return head.encode("latin-1") + (b"" if head_only else self.body)


def render_error(error: KimoError, *, as_html: bool = False) -> GatewayResponse:
    if as_html:
        context = {"title": HTTPStatus(error.status).phrase, "message": error.message}
        return _render_html(error.status, error.headers, "gateway/message.html", context)
    headers = {**error.headers, "Content-Type": "application/json"}
    return GatewayResponse(error.status, headers, json.dumps(error.body).encode())


def render_waiting_page(target: RouteTarget, url: str, *, with_logs: bool) -> GatewayResponse:
    """Return the 503 page for a target with no pod. It is served at `url`, and reloads itself."""
    failed = target.state == RouteState.FAILED
    headline = f"{target.name} {HEADLINES.get(target.state, 'is starting')}"
    context = {"target": target, "headline": headline, "failed": failed, "retry_path": RETRY_PATH, "url": url}
    context["logs"] = target.last_logs if with_logs else ""
    return _render_html(503, {"Retry-After": "5" if failed else "1"}, "gateway/waiting.html", context)


def redirect(url: str, cookies: Sequence[str] = ()) -> GatewayResponse:
    return GatewayResponse(303, {"Location": url, "Referrer-Policy": "no-referrer"}, cookies=cookies)


def redirect_by_page(url: str, cookies: Sequence[str]) -> GatewayResponse:
    """Return a page that goes on to `url` at once, after which a browser counts redirects from zero again."""
    context = {"title": "Signing in", "message": "This takes a moment."}
    headers = {"Refresh": f"0; url={url}", "Referrer-Policy": "no-referrer"}
    return replace(_render_html(200, headers, "gateway/message.html", context), cookies=cookies)


def allow_preflight(request: Request) -> GatewayResponse:
    """Return the answer that lets a page send the request that it asks about, with its cookies."""
    headers = {
        "Access-Control-Allow-Origin": request.header(b"origin"),
        "Access-Control-Allow-Credentials": "true",
        "Access-Control-Allow-Methods": request.header(b"access-control-request-method"),
        "Access-Control-Allow-Headers": request.header(b"access-control-request-headers"),
        "Access-Control-Max-Age": "600",
    }
    return GatewayResponse(200, headers)


def _render_html(status: int, headers: dict[str, str], template: str, context: dict) -> GatewayResponse:
    return GatewayResponse(status, {**headers, **HTML_HEADERS}, render_to_string(template, context).encode())
