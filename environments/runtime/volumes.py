"""Disks that outlive the pods which mount them."""

from collections.abc import Collection
from typing import Protocol


class Volumes(Protocol):
    """Any call may raise RuntimeUnavailable, and any may be repeated."""

    def create(self, volume_id: str, size_gib: int) -> None:
        """Raises Rejected or Declined as a pod's creation does."""

    def delete(self, volume_id: str) -> None:
        """Begin to remove it, with its data."""

    def list(self, volume_id: str = "") -> Collection[str]:
        """The ids of this installation's, those that are being removed among them."""
