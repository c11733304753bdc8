"""The interface to volumes: disks that outlive the pods which mount them."""

from collections.abc import Collection
from typing import Protocol


class RuntimeVolumes(Protocol):
    """A runtime's volumes. Every call is idempotent, and may raise RuntimeUnavailable."""

    def create(self, volume_id: str, size_gib: int) -> None:
        """Create the volume unless it exists. Raises SpecRejected or NeedsOperator."""

    def delete(self, volume_id: str) -> None:
        """Begin to remove the volume and its data."""

    def list(self, volume_id: str = "") -> Collection[str]:
        """Return the ids of this installation's volumes, or only that id. One being removed counts too."""

    def delete_workspace(self, workspace_id: str) -> None:
        """Begin to remove a session's workspace, if that has a disk of its own."""

    def list_workspaces(self) -> Collection[str]:
        """Return the ids of the sessions' workspaces that have disks of their own."""
