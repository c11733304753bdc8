"""Kimo's API, at KIMO_URL."""

import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse

from kimo.cli import output
from kimo.cli.errors import Failure, Outage, Refusal

T = TypeVar("T")
Json = dict[str, Any]
# A function gives it afresh for each try. An iterator, as of a pipe, can be sent only once.
Content = Iterable[bytes] | Callable[[], Iterable[bytes]]

CONNECT_S = 5
ANSWER_S = 100  # The API may queue a call for 30 s, and then hold it for 60.
PATIENCE_S = 30
RETRY_S = 0.5
RATE_PATIENCE_S = 120
PIECE_BYTES = 2**18
PAGE = 1000
THIS_MACHINE = re.compile(r"(.+\.)?localhost|127\.[\d.]+|\[::1\]")


class Api:
    def __init__(self, *, needs_key: bool = True, rate_patience_s: float = RATE_PATIENCE_S) -> None:
        self.origin, self.key, self.rate_patience_s = _origin(), _key(), rate_patience_s
        if needs_key and not self.key:
            raise Failure(
                "Set KIMO_API_KEY. The first `kimo up` printed a key; `kimo manage createkey` makes another."
            )
        self._connections = _connections(self.origin)
        self._lost_at: float | None = None

    def get(self, path: str, **query: Any) -> Json:
        return self.call("GET", path, **query)

    def call(self, method: str, path: str, body: Json | None = None, /, **query: Any) -> Json:
        with self.open(method, path, query, body) as answer:
            return self.decode(answer)

    def upload(self, path: str, content: Content, size: int | None, **query: Any) -> Json:
        """With its `size`, what is too large is refused before it is sent."""
        with self.open("PUT", path, query, content, size=size) as answer:
            return self.decode(answer)

    def each(self, path: str, /, **query: Any) -> Iterator[Json]:
        """All of a list. Only the cursor is taken from `next`, so that the key goes to no other address."""
        query = {"limit": PAGE, **query}
        while True:
            page = self.call("GET", path, **query)
            yield from page["results"]
            if not page.get("next"):
                return
            query["cursor"] = parse_qs(urlsplit(page["next"]).query)["cursor"][0]

    def stream(self, path: str, **query: Any) -> Iterator[bytes]:
        with self.open("GET", path, query, timeout_s=None) as answer:
            yield from pieces(answer)

    def follow(self, path: str) -> Iterator[bytes]:
        """Output to its end, as it comes. After a lost connection it goes on from where it was."""
        offset = 0
        while True:
            try:
                with self.open("GET", path, {"follow": True, "offset": offset}, timeout_s=None) as answer:
                    offset = int(answer.headers.get("Kimo-Offset", offset))
                    for piece in pieces(answer):
                        offset += len(piece)
                        yield piece
                return
            except Outage as outage:
                self._wait_out(outage)

    def follow_lines(self, path: str, **query: Any) -> Iterator[str]:
        """Yield a workload's log as it comes. After a lost connection, resume from the last line's cursor."""
        query |= {"follow": True, "cursors": True}
        while True:
            try:
                with self.open("GET", path, query, timeout_s=None) as answer:
                    query.setdefault("after", 0)
                    unfinished = b""
                    for piece in pieces(answer):
                        *lines, unfinished = (unfinished + piece).split(b"\n")
                        if lines:
                            query["after"] = int(lines[-1].partition(b" ")[0])
                            yield b"".join(line.partition(b" ")[2] + b"\n" for line in lines).decode()
                return
            except Outage as outage:
                self._wait_out(outage)

    def patiently(self, call: Callable[[], T]) -> T:
        """For a call that is safe to repeat, in work that a restart of Kimo should not end."""
        while True:
            try:
                return call()
            except Outage as outage:
                self._wait_out(outage)

    def _wait_out(self, outage: Outage) -> None:
        """All calls share one deadline, so that cleaning up after an outage does not wait for it again."""
        self._lost_at = lost_at = self._lost_at or time.monotonic()
        if time.monotonic() - lost_at > PATIENCE_S:
            raise outage
        time.sleep(RETRY_S)

    @contextmanager
    def open(
        self, method: str, path: str, query: Json, body: Any = None, **options: Any
    ) -> Iterator[BaseHTTPResponse]:
        """A call that a rate limit has refused has done nothing, so it is made again when it may be."""
        patience_s = -1 if isinstance(body, Iterator) else self.rate_patience_s
        while True:
            content = body() if callable(body) else body
            with self.send(method, f"api/v1/{path}", query, content, **options) as answer:
                if answer.status < 500:
                    self._lost_at = None
                if answer.status < 300:
                    yield answer
                    return
                refusal, pause_s = self._refusal(answer), _pause_s(answer)
            if not pause_s or (patience_s := patience_s - pause_s) < 0:
                raise refusal
            output.note(f"{refusal.message} Waiting.")
            time.sleep(pause_s)

    @contextmanager
    def send(
        self,
        method: str,
        path: str,
        query: Json,
        body: Any = None,
        *,
        size: int | None = None,
        idempotency_key: str = "",
        timeout_s: float | None = ANSWER_S,
    ) -> Iterator[BaseHTTPResponse]:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        headers |= {} if size is None else {"Content-Length": str(size)}
        headers |= {"Idempotency-Key": idempotency_key} if idempotency_key else {}
        given = urlencode(
            {name: value for name, value in query.items() if value is not None}, errors="replace"
        )
        try:
            answer = self._connections.urlopen(
                method,
                f"{self.origin}/{path}{'?' * bool(given)}{given}",
                body=json.dumps(body).encode() if isinstance(body, dict) else body,
                headers=headers,
                timeout=urllib3.Timeout(connect=CONNECT_S if method != "PUT" else ANSWER_S, read=timeout_s),
                retries=False,
                redirect=False,
                preload_content=False,
            )
            with answer:
                yield answer
        except urllib3.exceptions.HTTPError as error:
            raise Outage(
                f"Kimo cannot be reached at {self.origin} ({_cause(error)}). Start it, or set KIMO_URL."
            ) from None

    def decode(self, answer: BaseHTTPResponse) -> Json:
        with suppress(ValueError):
            if isinstance(body := json.loads(answer.read()), dict):
                return body
        raise self._stranger(answer)

    def _refusal(self, answer: BaseHTTPResponse) -> Failure:
        match self.decode(answer):
            case {"error": {"message": str(message)}} if answer.status in (502, 503, 504):
                return Outage(message)
            case {"error": {"message": str()} as error}:
                return Refusal(answer.status, error)
        return self._stranger(answer)

    def _stranger(self, answer: BaseHTTPResponse) -> Failure:
        if answer.status >= 500:
            return Outage(f"{self.origin} answered {answer.status} {answer.reason}. Try `kimo doctor`.")
        if answer.status == 429:
            return Failure(
                f"{self.origin} answered 429: something in front of Kimo limits the rate of calls."
            )
        place = answer.get_redirect_location()
        what = f"with a redirect to {place}" if place else f"{answer.status}, and not as Kimo's API does"
        return Failure(f"{self.origin} answered {what}. Check KIMO_URL.")


def pieces(answer: BaseHTTPResponse) -> Iterator[bytes]:
    return iter(lambda: answer.read1(PIECE_BYTES), b"")


def _pause_s(answer: BaseHTTPResponse) -> int:
    """A full quota is 429 too, and names no time."""
    seconds = answer.headers.get("Retry-After", "")
    return max(int(seconds), 1) if answer.status == 429 and re.fullmatch(r"[0-9]{1,9}", seconds) else 0


def _setting(name: str) -> str:
    """Without the quotes and the line end that a file of variables often leaves on it."""
    return os.environ.get(name, "").strip().strip("\"'")


def _key() -> str:
    key = _setting("KIMO_API_KEY").removeprefix("Bearer ")
    if not re.fullmatch(r"[!-~]*", key):
        raise Failure("KIMO_API_KEY is not valid. A key is ASCII, with no spaces.")
    return key


def _origin() -> str:
    given = _setting("KIMO_URL") or f"localhost:{_setting('KIMO_PORT') or 8080}"
    with suppress(ValueError):
        url = urllib3.util.parse_url(given if "://" in given else f"//{given}")
        # With no scheme, the key is sent in the clear only to this machine.
        scheme = url.scheme or ("http" if THIS_MACHINE.fullmatch(url.host or "") else "https")
        if url.host and scheme in ("http", "https"):
            return f"{scheme}://{url.netloc}" + re.sub(r"(/api(/v1)?|/admin)?/*$", "", url.path or "")
    raise Failure("KIMO_URL is not valid. It must be an address such as https://kimo.example.com.")


def _connections(origin: str) -> urllib3.PoolManager:
    url = urllib3.util.parse_url(origin)
    if not THIS_MACHINE.fullmatch(url.host or ""):
        from urllib.request import getproxies, proxy_bypass

        if (address := getproxies().get(url.scheme or "")) and not proxy_bypass(url.netloc or ""):
            try:
                proxy = urllib3.util.parse_url(address if "://" in address else f"http://{address}")
                login = urllib3.make_headers(proxy_basic_auth=proxy.auth and unquote(proxy.auth))
                return urllib3.ProxyManager(proxy.url, proxy_headers=login, maxsize=8)
            except ValueError:
                raise Failure(f"${url.scheme}_proxy must be the address of an HTTP proxy.") from None
    return urllib3.PoolManager(maxsize=8)


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error)
