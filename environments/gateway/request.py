"""A request's head: checked once, and written anew so that both sides agree on where it ends."""

import re
from urllib.parse import urlsplit

from environments.gateway.limits import MAX_HEAD_BYTES, HeadTooLarge
from kimo.core.errors import Invalid
from kimo.core.observability import logs
from projects.lifecycle import KEY_PREFIX

COOKIE_PREFIX = b"kimo_"
LOGIN_COOKIE = "kimo_login"
HOP_BY_HOP = frozenset([b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade"])
SET_ASIDE = HOP_BY_HOP | {
    *(b"host", b"content-length", b"transfer-encoding", b"kimo-token", b"cookie", b"authorization"),
    *(b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto"),
}
HOST = re.compile(rb"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:\d*)?")
SAFE_METHODS = frozenset([b"GET", b"HEAD", b"OPTIONS"])
KIMO_KEY = re.compile(rb"bearer\s+" + KEY_PREFIX.encode(), re.IGNORECASE)


class Request:
    __slots__ = (
        "_id",
        "aside",
        "chunked",
        "headers",
        "host",
        "is_1_1",
        "lines",
        "method",
        "replayable",
        "url",
        "websocket",
    )

    def __init__(self, method: bytes, url: bytes, version: str, headers: list[tuple[bytes, bytes]]) -> None:
        self.method, self.url, self.headers, self.is_1_1 = method, url, headers, version == "1.1"
        aside: dict[bytes, bytes] = {}
        lines = []
        for name, value in headers:
            if (key := name.lower()) not in SET_ASIDE:
                lines.append(b"%b: %b\r\n" % (name, value))
            elif key in aside:
                aside[key] += (b"; " if key == b"cookie" else b", ") + value
            else:
                aside[key] = value.rstrip()
        self.aside, self.host, self.lines = aside, aside.get(b"host", b""), b"".join(lines)
        if len(url) + len(self.lines) + sum(map(len, aside.values())) > MAX_HEAD_BYTES:
            raise HeadTooLarge
        if not (self.is_1_1 or version == "1.0") or method == b"CONNECT":
            raise Invalid("The gateway speaks HTTP/1.0 and HTTP/1.1, and does not take CONNECT.")
        if url[:1] != b"/" and url != b"*":
            self._take_host_from_url()
        if not HOST.fullmatch(self.host):
            raise Invalid("A request needs one valid Host header.")
        self.chunked = b"transfer-encoding" in aside
        if self.chunked and (aside[b"transfer-encoding"].lower() != b"chunked" or not self.is_1_1):
            raise Invalid("The only Transfer-Encoding is chunked, once, in HTTP/1.1.")
        has_body = self.chunked or aside.get(b"content-length", b"0") != b"0"
        self.replayable = method in SAFE_METHODS and not has_body
        self.websocket, self._id = False, ""

    @property
    def id(self) -> str:
        """Made when it is first needed, which on the fast path to a workload is never."""
        self._id = self._id or logs.request_id_from(self.header(b"x-request-id"))
        return self._id

    @property
    def path(self) -> str:
        return self.url.partition(b"?")[0].decode("latin-1")

    @property
    def is_from_browser(self) -> bool:
        return self.method == b"GET" and not self.websocket and "text/html" in self.header(b"accept").lower()

    @property
    def is_background_read(self) -> bool:
        """Whether a page that is already open has sent it, and it changes nothing. WebSockets are such."""
        is_from_page = any(map(self.header, (b"origin", b"referer", b"sec-fetch-mode")))
        return self.method in (b"GET", b"HEAD") and is_from_page and not self.is_from_browser

    def header(self, name: bytes) -> str:
        return next(
            (value.decode("latin-1").strip() for key, value in self.headers if key.lower() == name), ""
        )

    def login_cookies(self) -> list[str]:
        pairs = (
            pair.strip().partition("=")
            for pair in self.aside.get(b"cookie", b"").decode("latin-1").split(";")
        )
        return [value for name, _, value in pairs if name == LOGIN_COOKIE]

    def head(self, peer: bytes, scheme: bytes, *, trusted: bool) -> bytes:
        """As the next server gets it. Only a trusted one sees Kimo's credentials."""
        aside, extra = self.aside, b""
        if cookie := aside.get(b"cookie"):
            if not trusted and COOKIE_PREFIX in cookie:
                kept = (pair for pair in cookie.split(b";") if not pair.lstrip().startswith(COOKIE_PREFIX))
                cookie = b";".join(kept).strip()
            extra += cookie and b"Cookie: %b\r\n" % cookie
        if (authorization := aside.get(b"authorization")) and (trusted or not self._is_kimos(authorization)):
            extra += b"Authorization: %b\r\n" % authorization
        if self.chunked:
            extra += b"Transfer-Encoding: chunked\r\n"
        elif b"content-length" in aside:
            extra += b"Content-Length: %b\r\n" % aside[b"content-length"]
        if self.websocket:
            extra += b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        if trusted:  # Of two, web takes the last.
            extra += b"X-Request-Id: %b\r\n" % self.id.encode()
        if b"x-forwarded-for" in aside:
            peer = b"%b, %b" % (aside[b"x-forwarded-for"], peer)
        return (
            b"%b %b HTTP/1.1\r\nHost: %b\r\n%b%b"
            b"X-Forwarded-For: %b\r\nX-Forwarded-Host: %b\r\nX-Forwarded-Proto: %b\r\n\r\n"
        ) % (self.method, self.url, self.host, self.lines, extra, peer, self.host, scheme)

    def without_upgrade(self) -> bytes:
        """The head as it came, but for an offer to change the protocol."""
        lines = b"".join(b"%b: %b\r\n" % pair for pair in self.headers if pair[0].lower() != b"upgrade")
        return b"%b %b HTTP/1.%d\r\n%b\r\n" % (self.method, self.url, self.is_1_1, lines)

    def _is_kimos(self, authorization: bytes) -> bool:
        token = self.aside.get(b"kimo-token")
        return bool(KIMO_KEY.search(authorization) or (token and token in authorization.split()))

    def _take_host_from_url(self) -> None:
        try:
            parts = urlsplit(self.url)
        except ValueError:
            raise Invalid("The request's address is not valid.") from None
        self.host = parts.netloc
        self.url = (parts.path or b"/") + (parts.query and b"?" + parts.query)
