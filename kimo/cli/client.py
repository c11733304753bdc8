"""The HTTP client for Kimo's API, at KIMO_URL."""

import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse

from kimo.cli import credentials, output
from kimo.cli.errors import ApiResponseError, CliError, OutageError

Json = dict[str, Any]
# A function is called again for each attempt. An iterator, such as over a pipe, can be sent only once.
Content = Iterable[bytes] | Callable[[], Iterable[bytes]]

CONNECT_TIMEOUT_S = 5
READ_TIMEOUT_S = 100  # The API may queue a request for 30 s, and then long-poll for 60.
OUTAGE_TIMEOUT_S = 30
RETRY_INTERVAL_S = 0.5
CHUNK_BYTES = 2**18
PAGE_SIZE = 1000
LOOPBACK_HOST = re.compile(r"(.+\.)?localhost|127\.[\d.]+|\[::1\]")


class Api:
    """A client that is configured from the environment. Paths are relative to /api/v1/, except in `send`."""

    def __init__(
        self, *, needs_key: bool = True, rate_limit_timeout_s: float = 120, address: str = ""
    ) -> None:
        # A key in the environment is never sent to the server of a saved login, which may be another's.
        saved = {} if _read_key() else credentials.load()
        self.origin = _read_origin(address, next(reversed(saved), ""))
        self.key, self.rate_limit_timeout_s = _read_key() or saved.get(self.origin, ""), rate_limit_timeout_s
        if needs_key and not self.key:
            raise CliError("Set KIMO_API_KEY to the key from the first `kimo up`, or run `kimo login`.")
        self._pool = _create_pool(self.origin)
        self._outage_started_at: float | None = None

    def get(self, path: str, **query: Any) -> Json:
        return self.call("GET", path, **query)

    def call(self, method: str, path: str, body: Json | None = None, /, **query: Any) -> Json:
        """Make a request and return its JSON object. Raise ApiResponseError or OutageError if it fails."""
        with self.open(method, path, query, body) as response:
            return self.decode(response)

    def call_with_retry(self, method: str, path: str, **query: Any) -> Json:
        """Make an idempotent request and return its JSON, retrying through a short outage (a restart)."""
        while True:
            with self._suppress_short_outage():
                return self.call(method, path, **query)

    def upload(self, path: str, content: Content, size: int | None, **query: Any) -> Json:
        """PUT the content and return the JSON response. Given a `size`, the API can reject it unsent."""
        headers = {} if size is None else {"Content-Length": str(size)}
        with self.open("PUT", path, query, content, headers=headers) as response:
            return self.decode(response)

    def paginate(self, path: str, /, **query: Any) -> Iterator[Json]:
        """Yield every item of a list. Only the cursor of `next` is used, so the key goes to no other host."""
        query = {"limit": PAGE_SIZE, **query}
        while True:
            page = self.call("GET", path, **query)
            yield from page["results"]
            if not page.get("next"):
                return
            query["cursor"] = parse_qs(urlsplit(page["next"]).query)["cursor"][0]

    def stream(self, path: str, **query: Any) -> Iterator[bytes]:
        """Yield the body of a GET request as it arrives, with no read timeout."""
        with self.open("GET", path, query, timeout_s=None) as response:
            yield from iter_chunks(response)

    def follow_output(self, path: str) -> Iterator[bytes]:
        """Yield a run's or a terminal's output until it ends. After a short outage, resume at its offset."""
        query = {"follow": True, "offset": 0}
        while True:
            with self._suppress_short_outage(), self.open("GET", path, query, timeout_s=None) as response:
                query["offset"] = int(response.headers.get("Kimo-Offset", query["offset"]))
                for chunk in iter_chunks(response):
                    query["offset"] += len(chunk)
                    yield chunk
                return

    def follow_log(self, path: str, **query: Any) -> Iterator[str]:
        """Yield a workload's log in whole lines as it arrives. After a short outage, resume at its cursor."""
        query |= {"follow": True, "cursors": True}
        while True:
            with self._suppress_short_outage(), self.open("GET", path, query, timeout_s=None) as response:
                query.setdefault("after", 0)
                unfinished = b""
                for chunk in iter_chunks(response):
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    if lines:  # Each is a cursor, a space and the text.
                        query["after"] = int(lines[-1].partition(b" ")[0])
                        yield b"".join(line.partition(b" ")[2] + b"\n" for line in lines).decode()
                return

    @contextmanager
    def _suppress_short_outage(self) -> Iterator[None]:
        """Suppress an OutageError and sleep before the caller's retry, or raise it after OUTAGE_TIMEOUT_S.

        All requests share that deadline, so that cleaning up after an outage does not wait for it again.
        """
        try:
            yield
        except OutageError:
            self._outage_started_at = started_at = self._outage_started_at or time.monotonic()
            if time.monotonic() - started_at > OUTAGE_TIMEOUT_S:
                raise
            time.sleep(RETRY_INTERVAL_S)

    @contextmanager
    def open(
        self, method: str, path: str, query: Json, body: Any = None, **options: Any
    ) -> Iterator[BaseHTTPResponse]:
        """Yield the unread 2xx response to an API request, or raise CliError. `options` go to `send`.

        A rate-limited request has had no effect, so it is repeated after its Retry-After, for up to
        `rate_limit_timeout_s`, unless its body is an iterator.
        """
        remaining_s = 0 if isinstance(body, Iterator) else self.rate_limit_timeout_s
        while True:
            content = body() if callable(body) else body
            with self.send(method, f"api/v1/{path}", query, content, **options) as response:
                if response.status < 500:
                    self._outage_started_at = None
                if response.status < 300:
                    yield response
                    return
                error, delay_s = self._parse_error(response), _parse_retry_after(response)
            if not delay_s or delay_s > remaining_s:
                raise error
            remaining_s -= delay_s
            output.note(f"{error.message} Waiting.")
            time.sleep(delay_s)

    @contextmanager
    def send(
        self, method: str, path: str, query: Json, body: Any = None, **options: Any
    ) -> Iterator[BaseHTTPResponse]:
        """Send one request to a path from the origin, and yield the unread response, whatever its status.

        A dict is sent as JSON. `options` may have more `headers`, and a `timeout_s` for reads (None for no
        limit). Raise OutageError if the connection fails, also while the caller reads.
        """
        query = {name: value for name, value in query.items() if value is not None}
        authorization = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        # urllib3 applies the connect timeout to sending the body too, and an upload can stall for longer.
        connect_timeout_s = READ_TIMEOUT_S if method == "PUT" else CONNECT_TIMEOUT_S
        try:
            with self._pool.urlopen(
                method,
                f"{self.origin}/{path}?{urlencode(query, errors='replace')}".removesuffix("?"),
                body=json.dumps(body).encode() if isinstance(body, dict) else body,
                headers=authorization | options.get("headers", {}),
                timeout=urllib3.Timeout(
                    connect=connect_timeout_s, read=options.get("timeout_s", READ_TIMEOUT_S)
                ),
                retries=False,
                redirect=False,
                preload_content=False,
            ) as response:
                yield response
        except urllib3.exceptions.HTTPError as error:
            message = f"Kimo cannot be reached at {self.origin} ({_describe_root_cause(error)})."
            raise OutageError(f"{message} Start it, or set KIMO_URL.") from None

    def decode(self, response: BaseHTTPResponse) -> Json:
        """Return the response's body as a dict. Raise CliError if it is not a JSON object."""
        with suppress(ValueError):
            if isinstance(body := json.loads(response.read()), dict):
                return body
        raise self._explain_foreign_response(response)

    def _parse_error(self, response: BaseHTTPResponse) -> CliError:
        """Return the error for a response that is not 2xx. Raise CliError if its body is not JSON."""
        match self.decode(response):
            case {"error": {"message": str(message)}} if response.status in (502, 503, 504):
                return OutageError(message)
            case {"error": {"message": str()} as error}:
                return ApiResponseError(response.status, error)
        return self._explain_foreign_response(response)

    def _explain_foreign_response(self, response: BaseHTTPResponse) -> CliError:
        """Return the error for a response that came from a proxy or another server, and not from Kimo."""
        answered = f"{self.origin} answered {response.status}"
        if response.status >= 500:
            return OutageError(f"{answered} {response.reason}. Try `kimo doctor`.")
        if response.status == 429:
            return CliError(f"{answered}: something in front of Kimo limits the rate of calls.")
        location = response.get_redirect_location()
        detail = f"with a redirect to {location}" if location else "and not as Kimo's API does"
        return CliError(f"{answered}, {detail}. Check KIMO_URL.")


def iter_chunks(response: BaseHTTPResponse) -> Iterator[bytes]:
    """Return an iterator over the response's body that does not wait for a chunk to fill."""
    return iter(lambda: response.read1(CHUNK_BYTES), b"")


def _parse_retry_after(response: BaseHTTPResponse) -> int:
    """Return the seconds to wait after a rate limit, or 0 for any other error, such as a full quota's 429."""
    seconds = response.headers.get("Retry-After", "")
    return max(int(seconds), 1) if response.status == 429 and re.fullmatch(r"[0-9]{1,9}", seconds) else 0


def read_variable(name: str) -> str:
    """Return an environment variable without the quotes and line end that a .env file often leaves on it."""
    return os.environ.get(name, "").strip().strip("\"'")


def _read_key() -> str:
    """Return KIMO_API_KEY, or "" if it is not set. Raise CliError if it could not go in a header."""
    key = read_variable("KIMO_API_KEY").removeprefix("Bearer ")
    if not re.fullmatch(r"[!-~]*", key):
        raise CliError("KIMO_API_KEY is not valid. A key is ASCII, with no spaces.")
    return key


def _read_origin(given: str, last_login: str) -> str:
    """Return the first of `given`, KIMO_URL, KIMO_PORT, `last_login` and localhost that is set."""
    port = read_variable("KIMO_PORT")
    address = (
        given
        or read_variable("KIMO_URL")
        or (f"localhost:{port}" if port else last_login or "localhost:8080")
    )
    with suppress(ValueError):
        url = urllib3.util.parse_url(address if "://" in address else f"//{address}")
        # With no scheme, the key is sent unencrypted only over loopback.
        scheme = url.scheme or ("http" if LOOPBACK_HOST.fullmatch(url.host or "") else "https")
        if url.host and scheme in ("http", "https"):
            return f"{scheme}://{url.netloc}" + re.sub(r"(/api(/v1)?|/admin)?/*$", "", url.path or "")
    raise CliError("KIMO_URL is not valid. It must be an address such as https://kimo.example.com.")


def _create_pool(origin: str) -> urllib3.PoolManager:
    """Return a connection pool for the origin, through the environment's proxy unless that is bypassed."""
    url = urllib3.util.parse_url(origin)
    if not LOOPBACK_HOST.fullmatch(url.host or ""):
        from urllib.request import getproxies, proxy_bypass

        if (address := getproxies().get(url.scheme or "")) and not proxy_bypass(url.netloc or ""):
            try:
                proxy = urllib3.util.parse_url(address if "://" in address else f"http://{address}")
                login = urllib3.make_headers(proxy_basic_auth=unquote(proxy.auth) if proxy.auth else None)
                return urllib3.ProxyManager(proxy.url, proxy_headers=login, maxsize=8)
            except ValueError:
                raise CliError(f"${url.scheme}_proxy must be the address of an HTTP proxy.") from None
    return urllib3.PoolManager(maxsize=8)


def _describe_root_cause(error: BaseException) -> str:
    """Return the message of the innermost exception in the error's chain."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error)
