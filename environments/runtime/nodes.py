"""The interface to the machines that pods run on."""

from collections.abc import Generator, Sequence
from typing import Protocol

from msgspec import Struct


class NodeInfo(Struct, frozen=True):
    """A node as its runtime reports it."""

    name: str
    uid: str
    problem: str
    """Why the node is unhealthy, or empty if it is healthy."""
    cordoned: bool
    cpu: float
    memory_mib: int
    disk_mib: int | None = None
    """The ephemeral storage that pods can request, or None if the runtime schedules without it."""
    kernel: str = ""
    """The release of its kernel, as `uname -r` prints it, if the runtime reports that."""


class RuntimeNodes(Protocol):
    """A runtime's nodes. Every call is idempotent, and may raise RuntimeUnavailable."""

    def list(self, name: str = "") -> Sequence[NodeInfo]:
        """Return all nodes, or only the one with that name."""

    def cordon(self, host: NodeInfo, *, cordoned: bool) -> None:
        """Keep new pods off the node, or allow them again."""

    def retire(self, host: NodeInfo) -> None:
        """Keep new pods off the node until the machine's own administrator puts it back in service."""

    def watch(self) -> Generator[str | None, None, None]:
        """Yield every node's name, then that of each node that changes, and None at least every 10 s."""
