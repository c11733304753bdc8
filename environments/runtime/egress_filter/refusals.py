"""What the filter has refused, counted until it is stored."""

import threading
from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

MAX_REFUSALS = 100
"""How many different refusals are kept for one workload."""
MAX_OWNERS = 2000


class RefusalReason(StrEnum):
    NOT_ALLOWED = "not_allowed"
    PRIVATE_ADDRESS = "private_address"
    EXCLUDED_ADDRESS = "excluded_address"
    NO_NAME = "no_name"
    TOO_MANY_CONNECTIONS = "too_many_connections"


class Refused(Exception):
    def __init__(self, reason: RefusalReason, name: str = "") -> None:
        self.reason, self.name = reason, name


class Refusal(Struct, frozen=True):
    owner_id: str
    name: str
    port: int
    """53 for a DNS query."""
    reason: RefusalReason
    count: int
    first_at: datetime
    last_at: datetime


class RefusalBuffer:
    """Adds up equal refusals, and keeps each owner's latest MAX_REFUSALS. Any thread may use it."""

    def __init__(self) -> None:
        self._by_owner: dict[str, dict[tuple[str, int, str], Refusal]] = {}
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._by_owner)

    def add(self, refusals: Iterable[Refusal]) -> None:
        with self._lock:
            for new in refusals:
                own = self._by_owner.setdefault(new.owner_id, {})
                if old := own.pop(key := (new.name, new.port, new.reason), None):
                    first_at, last_at = min(old.first_at, new.first_at), max(old.last_at, new.last_at)
                    new = replace(new, count=old.count + new.count, first_at=first_at, last_at=last_at)
                own[key] = new
                if len(own) > MAX_REFUSALS:
                    del own[next(iter(own))]
                if len(self._by_owner) > MAX_OWNERS:
                    del self._by_owner[next(iter(self._by_owner))]

    def take(self) -> list[Refusal]:
        """Return all that has been added, and forget it."""
        with self._lock:
            taken, self._by_owner = self._by_owner, {}
        return [refusal for own in taken.values() for refusal in own.values()]
