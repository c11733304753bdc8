"""The client for the calls that only a volume has. Paths are percent-encoded, and relative to the volume."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field, to_builtins

from environments.guest.client import DISK_WAIT_S, Guest, Location
from environments.guest.replies import FileEntry, QuotedPath, Uint62

Moment = Annotated[float, Meta(ge=0, le=2**37)]


class FileAttributes(Struct, frozen=True):
    """The owner, group and mode to give to an entry. None leaves one as it is."""

    uid: int | None = None
    gid: int | None = None
    mode: int | None = None


class VolumeEntry(FileEntry, frozen=True, kw_only=True):
    path: QuotedPath
    uid: Uint62
    gid: Uint62
    accessed: Moment
    changed: Moment


class VolumePage(Struct, frozen=True):
    items: list[VolumeEntry] = field(name="entries")


class VolumeGuest(Guest):
    """A session's guest or a helper pod, in which a volume is mounted."""

    async def inspect_in_volume(self, at: Location) -> VolumeEntry:
        """Return an entry's status, without following a final symlink."""
        return await self._act_on("inspect_in_volume", at)

    async def walk_in_volume(self, at: Location, depth: int) -> list[VolumeEntry]:
        """Return the status of a folder's entries, down to `depth` levels."""
        page: Any = VolumePage
        return await self._collect("walk_in_volume", page, DISK_WAIT_S, **_place(at), depth=depth)

    async def make_folder_in_volume(
        self, at: Location, attributes: FileAttributes, *, with_parents: bool
    ) -> VolumeEntry:
        """Make a folder, and return its status. With `with_parents`, it may exist already."""
        return await self._act_on(
            "make_folder_in_volume", at, attributes=attributes, with_parents=with_parents
        )

    async def set_attributes_in_volume(self, at: Location, attributes: FileAttributes) -> VolumeEntry:
        return await self._act_on("set_attributes_in_volume", at, attributes=attributes)

    async def publish_in_volume(
        self, draft: Location, at: Location, attributes: FileAttributes, *, replace: bool
    ) -> VolumeEntry:
        """Give an uploaded file its attributes, move it to `at`, and return its status. The draft goes."""
        return await self._act_on(
            "publish_in_volume", at, draft=draft.path, attributes=attributes, replace=replace
        )

    async def _act_on(self, call: str, at: Location, **arguments: Any) -> VolumeEntry:
        return await self._call(call, VolumeEntry, DISK_WAIT_S, **_place(at), **to_builtins(arguments))


def _place(at: Location) -> dict[str, str]:
    return {"root": at.root, "path": at.path}
