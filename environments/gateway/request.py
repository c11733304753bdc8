"""A request's head. It is validated and re-encoded, so that both sides agree on where the request ends."""

import re
from functools import lru_cache
from string import punctuation
from urllib.parse import parse_qs, quote, urlsplit

from environments.gateway.limits import MAX_HEAD_BYTES, HeadTooLarge
from kimo.core.errors import Invalid
from kimo.core.observability import logs
from projects.lifecycle import KEY_PREFIX

COOKIE_PREFIX = b"kimo_"
LOGIN_COOKIE = "kimo_login"
CROSS_SITE_COOKIE = "kimo_ports"
TRAFFIC_TOKEN_HEADER = b"e2b-traffic-access-token"
# Some app servers read all of these spellings as one name.
USER_HEADERS = (b"kimo-user", b"kimo_user", b"kimo.user")
HOP_BY_HOP = frozenset([b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade"])
# The gateway drops, filters or rewrites these. It forwards all other headers as they came.
MANAGED_HEADERS = HOP_BY_HOP | {
    *(b"host", b"content-length", b"transfer-encoding", b"kimo-token", b"cookie", b"authorization"),
    TRAFFIC_TOKEN_HEADER,
    *(b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", *USER_HEADERS),
}
HOST = re.compile(rb"([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\])(:\d*)?")
SAFE_METHODS = frozenset([b"GET", b"HEAD", b"OPTIONS"])
KIMO_KEY = re.compile(rb"bearer\s+" + KEY_PREFIX.encode(), re.IGNORECASE)


class Request:
    """`managed` has the MANAGED_HEADERS by lower-case name, and `plain_lines` has the others, encoded."""

    __slots__ = (
        "_id",
        "chunked",
        "headers",
        "host",
        "is_1_1",
        "managed",
        "method",
        "plain_lines",
        "replayable",
        "url",
        "websocket",
    )

    def __init__(self, method: bytes, url: bytes, version: str, headers: list[tuple[bytes, bytes]]) -> None:
        """Raise HeadTooLarge, or Invalid for a bad version, method, host or framing."""
        self.method, self.url, self.headers, self.is_1_1 = method, url, headers, version == "1.1"
        managed: dict[bytes, bytes] = {}
        lines = []
        for name, value in headers:
            if (key := name.lower()) not in MANAGED_HEADERS:
                lines.append(b"%b: %b\r\n" % (name, value))
            elif key in managed:
                managed[key] += (b"; " if key == b"cookie" else b", ") + value
            else:
                managed[key] = value.rstrip()
        self.managed, self.host, self.plain_lines = managed, managed.get(b"host", b""), b"".join(lines)
        if len(url) + len(self.plain_lines) + sum(map(len, managed.values())) > MAX_HEAD_BYTES:
            raise HeadTooLarge
        if not (self.is_1_1 or version == "1.0") or method == b"CONNECT":
            raise Invalid("The gateway supports only HTTP/1.0 and HTTP/1.1, without CONNECT.")
        if url[:1] != b"/" and url != b"*":
            self._split_absolute_url()
        if not HOST.fullmatch(self.host):
            raise Invalid("A request needs one valid Host header.")
        self.chunked = b"transfer-encoding" in managed
        if self.chunked and (managed[b"transfer-encoding"].lower() != b"chunked" or not self.is_1_1):
            raise Invalid("Transfer-Encoding can only be chunked, given once, in HTTP/1.1.")
        has_body = self.chunked or managed.get(b"content-length", b"0") != b"0"
        self.replayable = method in SAFE_METHODS and not has_body
        self.websocket, self._id = False, ""

    @property
    def id(self) -> str:
        """The caller's X-Request-Id or a random id. It is lazy, because forwarding to a pod needs none."""
        self._id = self._id or logs.choose_request_id(self.header(b"x-request-id"))
        return self._id

    @property
    def path(self) -> str:
        return self.url.partition(b"?")[0].decode("latin-1")

    @property
    def is_from_browser(self) -> bool:
        return self.method == b"GET" and not self.websocket and "text/html" in self.header(b"accept").lower()

    @property
    def is_background_read(self) -> bool:
        """Whether this is a GET, HEAD or WebSocket from a page that is already open, not a navigation."""
        is_from_page = any(map(self.header, (b"origin", b"referer", b"sec-fetch-mode")))
        return self.method in (b"GET", b"HEAD") and is_from_page and not self.is_from_browser

    @property
    def is_preflight(self) -> bool:
        return self.method == b"OPTIONS" and bool(self.header(b"access-control-request-method"))

    def header(self, name: bytes) -> str:
        """Return the first value of the header with this lower-case name, or "" if there is none."""
        values = (value for key, value in self.headers if key.lower() == name)
        return next(values, b"").decode("latin-1").strip()

    def query_parameter(self, name: str) -> str:
        return parse_qs(self.url.partition(b"?")[2].decode("latin-1")).get(name, [""])[0]

    def login_cookies(self) -> list[tuple[str, str]]:
        """Return the name and the value of each of the request's login cookies."""
        cookies = self.managed.get(b"cookie", b"").decode("latin-1").split(";")
        pairs = (cookie.strip().partition("=") for cookie in cookies)
        return [(name, value) for name, _, value in pairs if name in (LOGIN_COOKIE, CROSS_SITE_COOKIE)]

    def encode_head(
        self, peer: bytes, scheme: bytes, *, trusted: bool, user: str = "", host_mask: bytes = b""
    ) -> bytes:
        """Return the head to send upstream. Only a trusted upstream gets Kimo's cookies and API keys."""
        managed, extra = self.managed, _encode_user(user) if user else b""
        if cookie := managed.get(b"cookie"):
            if not trusted and COOKIE_PREFIX in cookie:
                kept = (pair for pair in cookie.split(b";") if not pair.lstrip().startswith(COOKIE_PREFIX))
                cookie = b";".join(kept).strip()
            if cookie:
                extra += b"Cookie: %b\r\n" % cookie
        authorization = managed.get(b"authorization")
        if authorization and (trusted or not self._has_kimo_key(authorization)):
            extra += b"Authorization: %b\r\n" % authorization
        if self.chunked:
            extra += b"Transfer-Encoding: chunked\r\n"
        elif b"content-length" in managed:
            extra += b"Content-Length: %b\r\n" % managed[b"content-length"]
        if self.websocket:
            extra += b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
        if trusted:  # If the client has sent one too, web uses the last.
            extra += b"X-Request-Id: %b\r\n" % self.id.encode()
            if token := managed.get(TRAFFIC_TOKEN_HEADER):
                extra += b"%b: %b\r\n" % (TRAFFIC_TOKEN_HEADER, token)
        if b"x-forwarded-for" in managed:
            peer = b"%b, %b" % (managed[b"x-forwarded-for"], peer)
        host = host_mask.replace(b"${PORT}", self.host.partition(b"-")[0]) if host_mask else self.host
        return (
            b"%b %b HTTP/1.1\r\nHost: %b\r\n%b%b"
            b"X-Forwarded-For: %b\r\nX-Forwarded-Host: %b\r\nX-Forwarded-Proto: %b\r\n\r\n"
        ) % (self.method, self.url, host, self.plain_lines, extra, peer, self.host, scheme)

    def encode_without_upgrade(self) -> bytes:
        """Return the head as the client sent it, less its Upgrade header."""
        lines = b"".join(b"%b: %b\r\n" % pair for pair in self.headers if pair[0].lower() != b"upgrade")
        return b"%b %b HTTP/1.%d\r\n%b\r\n" % (self.method, self.url, self.is_1_1, lines)

    def _has_kimo_key(self, authorization: bytes) -> bool:
        """Return whether an Authorization value has a Kimo API key, or repeats the request's Kimo-Token."""
        token = self.managed.get(b"kimo-token")
        return bool(KIMO_KEY.search(authorization) or (token and token in authorization.split()))

    def _split_absolute_url(self) -> None:
        """Move an absolute URL's host into `host`, and leave the path and query in `url`."""
        try:
            parts = urlsplit(self.url)
        except ValueError:
            raise Invalid("The request's address is not valid.") from None
        self.host = parts.netloc
        self.url = (parts.path or b"/") + (parts.query and b"?" + parts.query)


@lru_cache(1024)
def _encode_user(name: str) -> bytes:
    """Return the Kimo-User line for a name, in which all but printable ASCII is percent-encoded."""
    return b"Kimo-User: %b\r\n" % quote(name, safe=punctuation.replace("%", "")).encode()
