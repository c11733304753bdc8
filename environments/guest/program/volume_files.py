"""The calls that only a volume has, and its size limit. `root` is its variable, and paths are quoted."""

import errno
import os
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote_to_bytes

from . import accounts, files, sizes, volumes
from .channel import Channel
from .wire import CallError, JsonObject

# The local node stops a pod whose volume is past its size, so these calls stay this far below it.
MARGIN_BYTES = 2**20
RECOUNT_AFTER_S = 2
REST_PER_SECOND_OF_COUNTING = 10


class VolumeUsage:
    """The disk that one volume uses: its last count, and what has been written through the guest since."""

    def __init__(self) -> None:
        self._lock, self._bytes, self._trusted_until = threading.Lock(), 0, 0.0

    def add(self, root: str, size: int) -> None:
        """Count that many more bytes, or raise if the volume has no room for them."""
        size_mib, top = volumes.list_mounted()[root]["size_mib"], volumes.resolve(root, "")
        disk, limit = os.statvfs(top), size_mib * 2**20 - MARGIN_BYTES
        if 0 < disk.f_blocks * disk.f_frsize <= size_mib * 2**20:
            return  # It has a file system of its own, which keeps the limit.
        with self._lock:
            if (began := time.monotonic()) > self._trusted_until or self._bytes + size > limit:
                self._bytes = sizes.count_bytes(top, limit)
                rest_s = REST_PER_SECOND_OF_COUNTING * (time.monotonic() - began)
                self._trusted_until = time.monotonic() + RECOUNT_AFTER_S + rest_s
            if self._bytes + size > limit:
                raise CallError("full", f"The volume is full: its size is {size_mib} MiB.")
            self._bytes += size


_usages: dict[str, VolumeUsage] = defaultdict(VolumeUsage)


class MeteredChannel(Channel):
    """A channel that counts the data that it receives against a volume's size."""

    def __init__(self, channel: Channel, root: str) -> None:
        super().__init__(channel.socket)
        self._root, self._has_more = root, False

    def receive(self) -> tuple[JsonObject, bytes]:
        header, data = super().receive()
        self._has_more = bool(data)
        _usages[self._root].add(self._root, len(data))
        return header, data

    def discard_rest(self) -> None:
        """Read an upload to its end. Closing with unread data resets the connection, and loses the reply."""
        while self._has_more:
            self._has_more = bool(super().receive()[1])


def within_size(write: Callable[..., None]) -> Callable[..., None]:
    """Return the call that writes one entry, changed so that it raises instead of overfilling a volume."""

    def call(channel: Channel, root: str, **arguments: Any) -> None:
        if root not in volumes.list_mounted():
            write(channel, root=root, **arguments)
            return
        _usages[root].add(root, sizes.BYTES_PER_FILE)
        try:
            write(metered := MeteredChannel(channel, root), root=root, **arguments)
        except (CallError, OSError) as error:
            if not isinstance(error, TimeoutError | ConnectionError):
                metered.discard_rest()
            raise

    return call


def inspect(channel: Channel, root: str, path: str) -> None:
    """Send the status of the entry at `path`, without following a final symlink."""
    try:
        channel.send(_describe(_resolve_parent(root, path), path))
    except NotADirectoryError:
        raise CallError("not_found", "A part of the path is a file, not a folder.") from None


def walk(channel: Channel, root: str, path: str, depth: int) -> None:
    """Send the status of a folder's entries, down to `depth` levels."""
    channel.send_list("entries", _walk(volumes.resolve(root, path), path, depth))


def make_folder(channel: Channel, root: str, path: str, with_parents: bool, attributes: JsonObject) -> None:
    """Make a folder with these attributes, and send its status. With `with_parents`, it may exist already."""
    full_path = volumes.resolve(root, path)
    is_new = not os.path.isdir(full_path)
    try:
        with accounts.acting_as(accounts.find("")):
            os.makedirs(full_path, exist_ok=True) if with_parents else os.mkdir(full_path)
    except FileExistsError:
        raise CallError("exists", "The path already exists.") from None
    try:
        _set_attributes(root, full_path, **attributes)
    except CallError:
        if is_new:
            with accounts.acting_as(accounts.find("")):
                os.rmdir(full_path)
        raise
    channel.send(_describe(full_path, path))


def set_attributes(channel: Channel, root: str, path: str, attributes: JsonObject) -> None:
    """Change an entry's owner, group or mode, and send its status."""
    _set_attributes(root, full_path := volumes.resolve(root, path), **attributes)
    channel.send(_describe(full_path, path))


def publish(
    channel: Channel, root: str, draft: str, path: str, replace: bool, attributes: JsonObject
) -> None:
    """Give the uploaded file `draft` these attributes, move it to `path`, and send its status.

    The mode defaults to that of the file which it replaces. The draft is gone afterwards in any case.
    """
    source = _resolve_parent(root, draft)
    try:
        full_path = volumes.resolve(root, path)
        if attributes["mode"] is None and os.path.isfile(full_path):
            attributes["mode"] = os.stat(full_path).st_mode & 0o777
        _set_attributes(root, source, **attributes)
        with files.write_lock, accounts.acting_as(accounts.find("")):
            if not replace and os.path.lexists(full_path):
                raise CallError("exists", "The path already exists.")
            os.replace(source, full_path)
    finally:
        with suppress(FileNotFoundError), accounts.acting_as(accounts.find("")):
            os.unlink(source)
    channel.send(_describe(full_path, path))


class VolumeCalls:
    """The calls for volumes that both a workload's guest and a helper pod serve."""

    inspect_in_volume = staticmethod(inspect)
    walk_in_volume = staticmethod(walk)
    make_folder_in_volume = staticmethod(within_size(make_folder))
    set_attributes_in_volume = staticmethod(set_attributes)
    publish_in_volume = staticmethod(publish)


def _set_attributes(root: str, full_path: bytes, **attributes: int | None) -> None:
    """Set the attributes of the volume's entry. Raises if a symlink has meanwhile been put in its path.

    This may run as root beside the workload, so the entry is opened first, and checked and changed as that.
    """
    if not accounts.CAN_SWITCH:
        _change(full_path, **attributes)
        return
    pinned = b"/proc/self/fd/%d" % (descriptor := os.open(full_path, os.O_PATH | os.O_NOFOLLOW))
    try:
        is_inside = (os.readlink(pinned) + b"/").startswith(volumes.resolve(root, "") + b"/")
        if not is_inside or stat.S_ISLNK(os.fstat(descriptor).st_mode):
            raise CallError("invalid", "A link leads out of the volume.")
        _change(pinned, **attributes)
    finally:
        os.close(descriptor)


def _change(full_path: bytes, uid: int | None, gid: int | None, mode: int | None) -> None:
    """Set those of the attributes that are given. Raises if the pod may not give files to that owner."""
    status = os.stat(full_path)
    owner = (status.st_uid if uid is None else uid, status.st_gid if gid is None else gid)
    if owner != (status.st_uid, status.st_gid):
        try:
            os.chown(full_path, *owner)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EINVAL):
                raise
            message = "The pod that has the volume now cannot give files to {}:{}."
            raise CallError("invalid", message.format(*owner)) from None
    if mode is not None:
        os.chmod(full_path, mode)


def _resolve_parent(root: str, path: str) -> bytes:
    """Return the real path of an entry, except that a symlink at its end is not followed."""
    folder, _, name = path.rpartition("/")
    return os.path.join(volumes.resolve(root, folder), unquote_to_bytes(name))


def _walk(folder: bytes, path: str, depth: int) -> Iterator[JsonObject]:
    """Yield the entries' status by name, each folder before its content, skipping what cannot be read."""
    for name in sorted(os.listdir(folder)):
        if name not in files.open_drafts:
            with suppress(FileNotFoundError, PermissionError):
                full_path = os.path.join(folder, name)
                yield (entry := _describe(full_path, f"{path}/{quote(name)}".lstrip("/")))
                if depth > 1 and entry["type"] == "folder":
                    yield from _walk(full_path, entry["path"], depth - 1)


def _describe(full_path: bytes, path: str) -> JsonObject:
    """Return an entry's status. `path` is where it is in the volume."""
    status = os.lstat(full_path)
    times = {"accessed": status.st_atime, "changed": status.st_ctime}
    entry = files.describe_entry(full_path, status) | {"name": path.rpartition("/")[2], "path": path}
    entry |= {name: min(max(moment, 0), 2**37) for name, moment in times.items()}
    link = quote(os.readlink(full_path)) if entry["type"] == "link" else None
    return entry | {"uid": status.st_uid, "gid": status.st_gid, "link": link}
