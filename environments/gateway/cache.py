"""What the fast path knows: dropped by message, re-read every second anyway, and kept through an outage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

from kimo.core.errors import DatabaseUnavailable, Unavailable

V = TypeVar("V")
REREAD_S = 1
# An entry that nobody uses is then read again only when asked for. It is kept in case of an outage.
REST_AFTER_READS = 10
FORGET_AFTER_READS = 120

log = logging.getLogger(__name__)


class Entry(Generic[V]):
    def __init__(self, value: V) -> None:
        self.value: V | None = value
        """None once the thing is gone."""
        self.fresh = True
        self.unused_for = 0
        self._changed = asyncio.Event()

    def set(self, value: V | None) -> None:
        if value != self.value:
            self.value = value
            self._changed.set()
            self._changed = asyncio.Event()

    async def changed(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()


class LiveCache(Generic[V]):
    """One read runs at a time, so an old answer cannot overwrite a newer one, nor a crowd flood SQL."""

    def __init__(
        self,
        load: Callable[[Collection[str]], Awaitable[Mapping[str, V]]],
        subjects: Callable[[V], tuple[str, ...]],
    ) -> None:
        self.entries: dict[str, Entry[V]] = {}
        self._load, self._subjects = load, subjects
        self._by_subject: dict[str, set[str]] = {}
        self._wanted: set[str] = set()
        self._heard: set[str] = set()
        self._work = asyncio.Event()
        self._next_read: asyncio.Future[bool] = asyncio.Future()

    def peek(self, key: str) -> Entry[V] | None:
        if (entry := self.entries.get(key)) and entry.fresh:
            entry.unused_for = 0
            return entry
        return None

    async def get(self, key: str) -> Entry[V] | None:
        return self.peek(key) or await self.reread(key)

    async def reread(self, key: str) -> Entry[V] | None:
        if entry := self.entries.get(key):
            entry.unused_for = 0
        self._want(key)
        if not await asyncio.shield(self._next_read) and key not in self.entries:
            raise DatabaseUnavailable
        return self.entries.get(key)

    def hear(self, subject: str) -> None:
        self._heard.add(subject)
        for key in self._by_subject.get(subject, ()):
            self.entries[key].fresh = False
            self._want(key)

    async def run(self) -> None:
        clock, full_read_at = asyncio.get_running_loop().time, 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(full_read_at):
                    await self._work.wait()
            if clock() >= full_read_at:
                full_read_at = clock() + REREAD_S
                self._age()
            keys, self._wanted, self._heard = self._wanted, set(), set()
            done, self._next_read = self._next_read, asyncio.Future()
            self._work.clear()
            done.set_result(not keys or await self._read(keys))

    async def _read(self, keys: set[str]) -> bool:
        try:
            values = await self._load(keys)
        except Exception as error:
            log.warning("Serving from the cache: %s", error, exc_info=not isinstance(error, Unavailable))
            for key in keys & self.entries.keys():
                self.entries[key].fresh = True
            return False
        for key in keys:
            self._store(key, values.get(key))
        return True

    def _store(self, key: str, value: V | None) -> None:
        entry = self.entries.get(key)
        if entry and entry.value and (value is None or self._subjects(value) != self._subjects(entry.value)):
            self._forget(key)
        if value is None:
            return
        entry = self.entries.setdefault(key, Entry(value))
        entry.set(value)
        for subject in self._subjects(value):
            self._by_subject.setdefault(subject, set()).add(key)
        # A message that came during the read may be about a change that the read did not see.
        entry.fresh = self._heard.isdisjoint(self._subjects(value))
        if not entry.fresh:
            self._want(key)

    def _age(self) -> None:
        for key, entry in list(self.entries.items()):
            entry.unused_for += 1
            if entry.unused_for > FORGET_AFTER_READS:
                self._forget(key)
            elif entry.unused_for > REST_AFTER_READS:
                entry.fresh = False
            else:
                self._wanted.add(key)

    def _forget(self, key: str) -> None:
        entry = self.entries.pop(key)
        for subject in self._subjects(entry.value) if entry.value else ():
            self._by_subject[subject].discard(key)
            if not self._by_subject[subject]:
                del self._by_subject[subject]
        entry.set(None)

    def _want(self, key: str) -> None:
        self._wanted.add(key)
        self._work.set()
