"""Several requests at once from one thread, each with a limit on its whole time."""

import asyncio
import time
from itertools import islice
from typing import Self

import aiohttp

from projects.webhooks import guard
from projects.webhooks.models import Attempt

TIMEOUT_S = 10
KEPT_BYTES = 4096
KEPT_HEADERS = 30
KEPT_CHARACTERS = 500


class Transport:
    """The loop runs only inside `collect`, so the caller can use the database between calls."""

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
        self._tasks.add(self._runner.get_loop().create_task(self._post(attempt, body)))

    def collect(self, seconds: float) -> list[Attempt]:
        """Wait until an attempt has ended, but no longer than this."""
        waiting = asyncio.wait(self._tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        done, self._tasks = self._runner.run(waiting)
        return [task.result() for task in done]

    async def _post(self, attempt: Attempt, body: str) -> Attempt:
        began = time.monotonic()
        try:
            async with (
                asyncio.timeout(TIMEOUT_S),
                self._session.post(
                    attempt.url, data=body.encode(), headers=attempt.request_headers, allow_redirects=False
                ) as response,
            ):
                await _keep(response, attempt)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if attempt.status is None:  # Once there is a status, the rest is only for the record.
                attempt.error = _storable(_explain(error))
        attempt.duration_ms = round((time.monotonic() - began) * 1000)
        return attempt


async def _open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=guard.open_socket),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding"],
    )


async def _keep(response: aiohttp.ClientResponse, attempt: Attempt) -> None:
    attempt.status = response.status
    headers = islice(response.headers.items(), KEPT_HEADERS)
    attempt.response_headers = {_storable(name): _storable(value) for name, value in headers}
    if 300 <= response.status < 400:
        attempt.error = f"It answered {response.status}, and redirects are not followed"
    try:
        start = await response.content.readexactly(KEPT_BYTES)
    except asyncio.IncompleteReadError as short:
        start = short.partial
    attempt.response_body = start.decode(errors="replace").replace("\0", "")


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"It did not answer within {TIMEOUT_S} s"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"Cannot connect to {error.host}: {error.os_error}"
    if isinstance(error, aiohttp.ClientResponseError):
        return f"Its answer is not valid HTTP: {error.message}"
    return str(error) or type(error).__name__


def _storable(text: str) -> str:
    return text[:KEPT_CHARACTERS].encode(errors="replace").decode().replace("\0", "")
