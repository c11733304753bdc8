"""Checks a condition for all waiting requests with one query, so that each costs almost nothing."""

import asyncio
import contextvars
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from kimo.core.db.connections import in_thread
from kimo.core.errors import Unavailable

Key = TypeVar("Key", bound=Hashable)

executor = ThreadPoolExecutor(1, "checks")
log = logging.getLogger(__name__)


@dataclass
class Batch(Generic[Key]):
    """The keys that the requests of one event loop are waiting for."""

    watched: Counter[Key] = field(default_factory=Counter)
    asked: dict[Key, asyncio.Future[bool]] = field(default_factory=dict)
    has_questions: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class BatchedCheck(Generic[Key]):
    """Calls `find` with all watched keys every `every_s`, and then `on_found` with each that it returns."""

    def __init__(
        self, find: Callable[[set[Key]], set[Key]], on_found: Callable[[Key], None], *, every_s: float
    ) -> None:
        self._find, self._on_found, self._every_s = find, on_found, every_s
        self._batches: WeakKeyDictionary[asyncio.AbstractEventLoop, Batch[Key]] = WeakKeyDictionary()

    @contextmanager
    def watch(self, key: Key) -> Iterator[None]:
        """Include the key in the periodic checks while the block runs."""
        if not (batch := self._batches.get(loop := asyncio.get_running_loop())):
            batch = self._batches[loop] = Batch()
            batch.task = loop.create_task(self._run(batch), context=contextvars.Context())
        batch.watched[key] += 1
        try:
            yield
        finally:
            batch.watched[key] -= 1
            if not batch.watched[key]:
                del batch.watched[key]

    async def check(self, key: Key) -> bool:
        """Return whether `find` returns this watched key now. Calls that come together share one query."""
        batch = self._batches[loop := asyncio.get_running_loop()]
        batch.has_questions.set()
        return await asyncio.shield(batch.asked.setdefault(key, loop.create_future()))

    async def _run(self, batch: Batch[Key]) -> None:
        """Answer each `check` at once, and make the periodic checks, until no key is watched."""
        loop = asyncio.get_running_loop()
        due_at = loop.time() + self._every_s
        try:
            while batch.watched:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(due_at):
                        await batch.has_questions.wait()
                batch.has_questions.clear()
                asked, batch.asked, watched = batch.asked, {}, set()
                if loop.time() >= due_at:
                    watched, due_at = batch.watched.keys() - asked, loop.time() + self._every_s
                found = await self._try_to_find({*asked, *watched})
                for key, answer in asked.items():
                    answer.set_result(key in found)
                for key in found & watched:
                    self._on_found(key)
        finally:
            del self._batches[loop]

    async def _try_to_find(self, keys: set[Key]) -> set[Key]:
        """Return what `find` returns, or nothing if it fails. The next periodic check makes up for that."""
        try:
            return await in_thread(executor, self._find, keys) if keys else set()
        except Unavailable as outage:
            log.warning("Waiting requests could not be checked: %s", outage)
        except Exception:
            log.exception("Checking waiting requests failed")
        return set()
