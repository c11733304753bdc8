"""What the gateway itself answers: JSON for programs, and a page for browsers."""

import json
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from django.template.loader import render_to_string

from environments.gateway.targets import Target
from environments.workloads.routing import RouteState
from kimo.core.errors import KimoError

RETRY_PATH = "/.kimo/retry"
HEADLINES = {
    RouteState.FAILED: "could not start",
    RouteState.UNHEALTHY: "is down",
    RouteState.PAUSED: "is paused",
}
HTML = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
}


@dataclass(frozen=True)
class Page:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""

    def encode(self, *, keep_alive: bool, head_only: bool = False) -> bytes:
        headers = {"Cache-Control": "no-store", "Content-Length": len(self.body), **self.headers}
        if not keep_alive:
            headers["Connection"] = "close"
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}\r\n{lines}\r\n"
        return head.encode() + (b"" if head_only else self.body)


def refusal(error: KimoError, *, as_html: bool = False) -> Page:
    if as_html:
        context = {"title": HTTPStatus(error.status).phrase, "message": error.message}
        return _html(error.status, error.headers, "gateway/refusal.html", context)
    return Page(
        error.status, {**error.headers, "Content-Type": "application/json"}, json.dumps(error.body).encode()
    )


def waiting(target: Target, url: str) -> Page:
    """It is served at the address that was asked for, so reloading it leads there."""
    failed = target.state == RouteState.FAILED
    news = HEADLINES.get(target.state, "is starting")
    context = {"target": target, "news": news, "failed": failed, "retry_path": RETRY_PATH, "url": url}
    return _html(503, {"Retry-After": "5" if failed else "1"}, "gateway/waiting.html", context)


def redirect(path: str, **headers: str) -> Page:
    return Page(303, {"Location": path, "Referrer-Policy": "no-referrer", **headers})


def _html(status: int, headers: dict[str, str], template: str, context: dict[str, Any]) -> Page:
    return Page(status, {**headers, **HTML}, render_to_string(template, context).encode())
