"""The machines that pods run on."""

from collections.abc import Generator, Sequence
from typing import Protocol

from msgspec import Struct


class Host(Struct, frozen=True):
    """What a runtime says of a node."""

    name: str
    uid: str
    problem: str
    """Empty while it is healthy."""
    cordoned: bool
    cpu: float
    memory_mib: int


class Nodes(Protocol):
    """Any call may raise RuntimeUnavailable, and any may be repeated."""

    def list(self, name: str = "") -> Sequence[Host]: ...

    def cordon(self, host: Host, *, closed: bool) -> None:
        """Keep new pods off it, or let them on again."""

    def retire(self, host: Host) -> None:
        """Keep new pods off it until its own administrator puts it back."""

    def watch(self) -> Generator[str | None, None, None]:
        """The name of each that may have changed, beginning with all. Yields at least every ten seconds."""
