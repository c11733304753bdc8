"""Ends a long poll, an upload or a stream once its caller has lost the access that it began with."""

import asyncio
from collections.abc import AsyncIterator, Collection, Hashable
from contextlib import asynccontextmanager
from typing import Any, Protocol, Self

from kimo.core.api.batched_checks import BatchedCheck
from kimo.core.errors import Unauthenticated

CHECK_EVERY_S = 1
LAPSED = "This key has lost its access while the request was open."


class Permit(Hashable, Protocol):
    """What a request was allowed to do. A view sets one as its response's `permit`."""

    @classmethod
    def find_lapsed(cls, permits: Collection[Self]) -> set[Self]:
        """Return those of the permits that would not be given again now."""


_timeouts: dict[Permit, set[asyncio.Timeout]] = {}


@asynccontextmanager
async def while_permitted(permit: Permit | None) -> AsyncIterator[None]:
    """Run the block. If the permit lapses meanwhile, cancel the block and raise Unauthenticated."""
    if permit is None:
        yield
        return
    timeout = asyncio.timeout(None)
    try:
        async with timeout:
            _timeouts.setdefault(permit, set()).add(timeout)
            with _checks.watch(permit):
                yield
    except TimeoutError:
        if timeout.expired():
            raise Unauthenticated(LAPSED) from None
        raise
    finally:
        _timeouts[permit].discard(timeout)
        if not _timeouts[permit]:
            del _timeouts[permit]


async def stream_while_permitted(permit: Permit, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yield the chunks. Raises Unauthenticated, which cuts the response off, once the permit lapses."""
    clock = asyncio.get_running_loop().time
    checked_at = clock()
    while True:
        async with while_permitted(permit):
            # The periodic check would miss a stream that spends its time waiting for a slow reader.
            if clock() - checked_at > CHECK_EVERY_S:
                checked_at = clock()
                if await _checks.check(permit):
                    raise Unauthenticated(LAPSED)
            chunk = await anext(chunks, None)
        if chunk is None:
            return
        yield chunk


def _find_lapsed(permits: set[Any]) -> set[Any]:
    """Return the lapsed ones among permits of any type."""
    kinds: set[Any] = set(map(type, permits))
    return {
        each for kind in kinds for each in kind.find_lapsed([one for one in permits if type(one) is kind])
    }


def _expire(permit: Permit) -> None:
    for timeout in _timeouts.get(permit, ()):
        if not timeout.expired():
            timeout.reschedule(0)


_checks: BatchedCheck[Permit] = BatchedCheck(_find_lapsed, _expire, every_s=CHECK_EVERY_S)
