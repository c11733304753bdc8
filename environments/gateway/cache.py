"""The fast path's cache: invalidated by notifications, refreshed every second, and kept through an outage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

from kimo.core.errors import DatabaseUnavailable, Unavailable

V = TypeVar("V")
REFRESH_INTERVAL_S = 1
# An entry that is unused for this many refreshes is reloaded only on demand. It is kept in case of an outage.
STALE_AFTER_REFRESHES = 10
EVICT_AFTER_REFRESHES = 120

log = logging.getLogger(__name__)


class CacheEntry(Generic[V]):
    def __init__(self, value: V) -> None:
        self.value: V | None = value
        """The latest value, or None once the entry has been evicted."""
        self.fresh = True
        self.unused_refreshes = 0
        self._changed = asyncio.Event()

    def set(self, value: V | None) -> None:
        """Store the value, and if it differs from the last, wake the tasks that wait for a change."""
        if value != self.value:
            self.value = value
            self._changed.set()
            self._changed = asyncio.Event()

    async def wait_for_change(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()


class LiveCache(Generic[V]):
    """A cache that loads one batch at a time, so old values never replace new ones and SQL is not flooded.

    `subjects_of` returns the ids of the objects whose changes invalidate a value.
    """

    def __init__(
        self,
        load: Callable[[Collection[str]], Awaitable[Mapping[str, V]]],
        subjects_of: Callable[[V], tuple[str, ...]],
    ) -> None:
        self._load, self._subjects_of = load, subjects_of
        self._entries: dict[str, CacheEntry[V]] = {}
        self._keys_by_subject: dict[str, set[str]] = {}
        self._queued_keys: set[str] = set()
        self._changed_subjects: set[str] = set()
        self._load_requested = asyncio.Event()
        self._next_load: asyncio.Future[bool] = asyncio.Future()

    def get_fresh(self, key: str) -> CacheEntry[V] | None:
        """Return the key's entry and mark it as used, or return None if it is missing or stale."""
        if (entry := self._entries.get(key)) and entry.fresh:
            entry.unused_refreshes = 0
            return entry
        return None

    async def get(self, key: str) -> CacheEntry[V] | None:
        return self.get_fresh(key) or await self.reload(key)

    async def reload(self, key: str) -> CacheEntry[V] | None:
        """Load the key with the next batch, and return its entry, or None if it has no value.

        If the load fails, returns the old entry, or raises DatabaseUnavailable if there is none.
        """
        if entry := self._entries.get(key):
            entry.unused_refreshes = 0
        self._request_load(key)
        if not await asyncio.shield(self._next_load) and key not in self._entries:
            raise DatabaseUnavailable
        return self._entries.get(key)

    def invalidate(self, subject: str) -> None:
        """Mark as stale, and queue for loading, each entry that depends on the object with this id."""
        self._changed_subjects.add(subject)
        for key in self._keys_by_subject.get(subject, ()):
            self._entries[key].fresh = False
            self._request_load(key)

    async def run(self) -> None:
        """Load queued keys as they come, and refresh the entries in use periodically, until cancelled."""
        clock, refresh_at = asyncio.get_running_loop().time, 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(refresh_at):
                    await self._load_requested.wait()
            if clock() >= refresh_at:
                refresh_at = clock() + REFRESH_INTERVAL_S
                self._age_entries()
            keys, self._queued_keys, self._changed_subjects = self._queued_keys, set(), set()
            loaded, self._next_load = self._next_load, asyncio.Future()
            self._load_requested.clear()
            loaded.set_result(await self._load_batch(keys) if keys else True)

    async def _load_batch(self, keys: set[str]) -> bool:
        """Load and store the keys, and return whether that worked. If not, the old entries count as fresh."""
        try:
            values = await self._load(keys)
        except Exception as error:
            log.warning("Serving from the cache: %s", error, exc_info=not isinstance(error, Unavailable))
            for key in keys & self._entries.keys():
                self._entries[key].fresh = True
            return False
        for key in keys:
            self._store(key, values.get(key))
        return True

    def _store(self, key: str, value: V | None) -> None:
        """Update the key's entry in place, but evict it if its value is gone or is about other objects."""
        old_value = self._entries[key].value if key in self._entries else None
        if old_value and (value is None or self._subjects_of(value) != self._subjects_of(old_value)):
            self._evict(key)
        if value is None:
            return
        entry = self._entries.setdefault(key, CacheEntry(value))
        entry.set(value)
        for subject in self._subjects_of(value):
            self._keys_by_subject.setdefault(subject, set()).add(key)
        # A notification that came during the load may be about a change that the load did not see.
        entry.fresh = self._changed_subjects.isdisjoint(self._subjects_of(value))
        if not entry.fresh:
            self._request_load(key)

    def _age_entries(self) -> None:
        """Queue the recently used entries for loading, mark older ones as stale, and evict the oldest."""
        for key, entry in list(self._entries.items()):
            entry.unused_refreshes += 1
            if entry.unused_refreshes > EVICT_AFTER_REFRESHES:
                self._evict(key)
            elif entry.unused_refreshes > STALE_AFTER_REFRESHES:
                entry.fresh = False
            else:
                self._queued_keys.add(key)

    def _evict(self, key: str) -> None:
        """Remove the key's entry and set its value to None, which revokes the requests that rely on it."""
        entry = self._entries.pop(key)
        for subject in self._subjects_of(entry.value) if entry.value else ():
            self._keys_by_subject[subject].discard(key)
            if not self._keys_by_subject[subject]:
                del self._keys_by_subject[subject]
        entry.set(None)

    def _request_load(self, key: str) -> None:
        self._queued_keys.add(key)
        self._load_requested.set()
