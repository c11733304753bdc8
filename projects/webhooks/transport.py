"""An HTTP client that makes several requests at once from one thread, each with a total timeout."""

import asyncio
import time
from itertools import islice
from typing import Self

import aiohttp

from projects.webhooks import guard
from projects.webhooks.models import Attempt

TIMEOUT_S = 10
MAX_BODY_BYTES = 4096
MAX_HEADERS = 30
MAX_TEXT_LENGTH = 500


class WebhookTransport:
    """Runs its event loop only inside `collect`, so the caller can use the database between calls."""

    def __enter__(self) -> Self:
        self._runner = asyncio.Runner()
        self._session = self._runner.run(_open_session())
        self._tasks: set[asyncio.Task[Attempt]] = set()
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        self._runner.run(self._session.close())
        self._runner.close()

    def start(self, attempt: Attempt, body: str) -> None:
        """Schedule the attempt's request. It makes progress only while `collect` runs."""
        self._tasks.add(self._runner.get_loop().create_task(self._post(attempt, body)))

    def collect(self, timeout_s: float) -> list[Attempt]:
        """Wait up to `timeout_s` for a request to end, and return the unsaved attempts that have ended."""
        waiting = asyncio.wait(self._tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        done, self._tasks = self._runner.run(waiting)
        return [task.result() for task in done]

    async def _post(self, attempt: Attempt, body: str) -> Attempt:
        """POST the body, and return the attempt with its duration and its response or error filled in."""
        began = time.monotonic()
        try:
            async with (
                asyncio.timeout(TIMEOUT_S),
                self._session.post(
                    attempt.url, data=body.encode(), headers=attempt.request_headers, allow_redirects=False
                ) as response,
            ):
                await _copy_response(response, attempt)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if attempt.status is None:  # Once there is a status, an error in the body does not matter.
                attempt.error = _sanitize(_describe_error(error))
        attempt.duration_ms = round((time.monotonic() - began) * 1000)
        return attempt


async def _open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=guard.open_socket),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding"],
    )


async def _copy_response(response: aiohttp.ClientResponse, attempt: Attempt) -> None:
    """Copy the response's status, first headers and first bytes to the attempt. A redirect is an error."""
    attempt.status = response.status
    headers = islice(response.headers.items(), MAX_HEADERS)
    attempt.response_headers = {_sanitize(name): _sanitize(value) for name, value in headers}
    if 300 <= response.status < 400:
        attempt.error = f"The receiver returned {response.status}, and redirects are not followed"
    try:
        body = await response.content.readexactly(MAX_BODY_BYTES)
    except asyncio.IncompleteReadError as error:
        body = error.partial
    attempt.response_body = body.decode(errors="replace").replace("\0", "")


def _describe_error(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"The receiver did not answer within {TIMEOUT_S} s"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"Cannot connect to {error.host}: {error.os_error}"
    if isinstance(error, aiohttp.ClientResponseError):
        return f"The response is not valid HTTP: {error.message}"
    return str(error) or type(error).__name__


def _sanitize(text: str) -> str:
    """Truncate the text, and rid it of the NULs and lone surrogates that PostgreSQL cannot store."""
    return text[:MAX_TEXT_LENGTH].encode(errors="replace").decode().replace("\0", "")
