"""The calls that watch a folder for changes, with inotify."""

import os
import select
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote

from . import files, folders, server
from .channel import Channel
from .wire import CallError, JsonObject

MAX_WATCHES = 32
MAX_UNREAD = 10_000
ABANDONED_AFTER_S = 600

# As in <sys/inotify.h>.
EVENT = struct.Struct("iIII")
MOVED_FROM, MOVED_TO, OVERFLOW, IGNORED, IS_FOLDER = 0x40, 0x80, 0x4000, 0x8000, 0x40000000
CHANGE_KINDS = {
    0x2: "write",
    0x4: "chmod",
    MOVED_FROM: "rename",
    MOVED_TO: "create",
    0x100: "create",
    0x200: "remove",
}

_watches: dict[str, "FolderWatch"] = {}
_lock = threading.Lock()


def start_watch(channel: Channel, id: str, path: str, recursive: bool, with_entries: bool) -> None:
    """Start watching a folder under that id. At the limit, stop an abandoned watch first, or else raise."""
    with _lock:
        if len(_watches) >= MAX_WATCHES:
            oldest = min(_watches, key=lambda each: _watches[each].polled_at)
            if time.monotonic() - _watches[oldest].polled_at < ABANDONED_AFTER_S:
                raise CallError("invalid", f"There can be {MAX_WATCHES} watches at once. Stop one first.")
            _watches.pop(oldest).stop()
        _watches[id] = FolderWatch(files.expand_quoted(path), recursive, with_entries)
    channel.send({})


def send_changes(channel: Channel, id: str, wait_s: float) -> None:
    """Send the watch's changes since the last call, waiting up to `wait_s` for the first."""
    channel.send_list("changes", _find_watch(id).pop_changes(wait_s))


def stop_watch(channel: Channel, id: str) -> None:
    with _lock:
        _find_watch(id).stop()
        del _watches[id]
    channel.send({})


def _find_watch(id: str) -> "FolderWatch":
    if watch := _watches.get(id):
        return watch
    raise CallError("not_found", "There is no such watch.")


class FolderWatch:
    def __init__(self, root: bytes, recursive: bool, with_entries: bool) -> None:
        """Start queueing the folder's changes on a thread. `with_entries` adds each file's details."""
        os.scandir(root).close()  # Raises unless it is a folder.
        self.polled_at = time.monotonic()
        self._root, self._recursive, self._with_entries = root, recursive, with_entries
        self._folders: dict[int, bytes] = {}
        self._unread: list[JsonObject] = []
        self._changed = threading.Condition()
        self._problem, self._upload_cookie = "", 0
        self._inotify = _call_libc("inotify_init1", os.O_CLOEXEC)
        try:
            self._watch_folder(root)
            self._stop_read_fd, self._stop_write_fd = os.pipe()
        except BaseException:
            os.close(self._inotify)
            raise
        server.start_thread(self._read_events)

    def pop_changes(self, wait_s: float) -> list[JsonObject]:
        """Return and clear the queued changes, waiting up to `wait_s`. Raises if the watch has failed."""
        self.polled_at = time.monotonic()
        with self._changed:
            self._changed.wait_for(lambda: self._unread or self._problem, wait_s)
            if self._problem and not self._unread:
                raise CallError("conflict", f"Changes have been missed. {self._problem}.")
            changes, self._unread = self._unread, []
        return changes

    def stop(self) -> None:
        """Tell the watch's thread to end, by closing the pipe that it polls."""
        os.close(self._stop_write_fd)

    def _watch_folder(self, top: bytes) -> list[bytes]:
        """Add a folder to inotify. If recursive, add its subfolders too, and return all paths below it."""
        self._folders[_call_libc("inotify_add_watch", self._inotify, top, sum(CHANGE_KINDS))] = top
        found = []
        for name in sorted(os.listdir(top)) if self._recursive else ():
            found.append(full_path := os.path.join(top, name))
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                if os.path.isdir(full_path) and not os.path.islink(full_path):
                    found += self._watch_folder(full_path)
        return found

    def _read_events(self) -> None:
        """Handle inotify events until the watch is stopped or fails, and then close its descriptors."""
        poll = select.poll()
        for descriptor in (self._inotify, self._stop_read_fd):
            poll.register(descriptor, select.POLLIN)
        while not self._problem and self._stop_read_fd not in dict(poll.poll()):
            with self._changed:
                try:
                    for event in _parse_events(os.read(self._inotify, 2**16)):
                        self._handle_event(*event)
                except (OSError, CallError, RecursionError) as error:
                    self._problem = str(error).rstrip(".")
                self._changed.notify_all()
        os.close(self._inotify)
        os.close(self._stop_read_fd)

    def _handle_event(self, watch_id: int, mask: int, cookie: int, name: bytes) -> None:
        """Queue the changes that one inotify event stands for. Raises if inotify has lost events."""
        if mask & OVERFLOW:
            raise CallError("conflict", "They came faster than they could be read")
        if mask & IGNORED:
            self._folders.pop(watch_id, None)
        if name.startswith(files.DRAFT_PREFIX):
            if mask & MOVED_FROM:
                self._upload_cookie = cookie
        elif name and watch_id in self._folders and (kind := CHANGE_KINDS.get(mask & ~IS_FOLDER)):
            self._queue_change(kind, full_path := os.path.join(self._folders[watch_id], name))
            if mask & MOVED_TO and cookie == self._upload_cookie:  # An upload's draft was renamed.
                self._queue_change("chmod", full_path)  # These two were done to it under its draft's name.
                self._queue_change("write", full_path)
            if mask & IS_FOLDER and self._recursive:
                self._update_subfolder(kind, full_path)

    def _update_subfolder(self, kind: str, full_path: bytes) -> None:
        """Forget a subfolder that has moved away, or watch a new one and report its content as created."""
        if kind == "rename":
            for watch_id, path in list(self._folders.items()):
                if (path + b"/").startswith(full_path + b"/"):
                    del self._folders[watch_id]
        elif kind == "create":  # It may have been filled before it was watched.
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                for existing in self._watch_folder(full_path):
                    self._queue_change("create", existing)

    def _queue_change(self, kind: str, full_path: bytes) -> None:
        """Queue a change, unless it is to an upload's draft or repeats a write. Raises on a full queue."""
        if len(self._unread) >= MAX_UNREAD:
            raise CallError("conflict", f"More than {MAX_UNREAD} were waiting to be read")
        if os.path.basename(full_path).startswith(files.DRAFT_PREFIX):
            return
        change: JsonObject = {"kind": kind, "path": quote(os.path.relpath(full_path, self._root))}
        with suppress(OSError):
            if self._with_entries and kind not in ("remove", "rename"):
                change["entry"] = folders.describe_details(full_path)
        if kind != "write" or self._unread[-1:] != [change]:
            self._unread.append(change)


def _parse_events(data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield the watch descriptor, mask, cookie and name of each inotify event in the data."""
    offset = 0
    while offset < len(data):
        watch_id, mask, cookie, length = EVENT.unpack_from(data, offset)
        offset += EVENT.size + length
        yield watch_id, mask, cookie, data[offset - length : offset].rstrip(b"\0")


def _call_libc(function: str, *arguments: object) -> int:
    """Call a function of the C library, and return its result. Raises OSError if that is negative."""
    import ctypes  # Imported late, to save memory in a guest that watches nothing.

    if not (call := getattr(ctypes.CDLL(None, use_errno=True), function, None)):
        raise CallError("invalid", "Watching needs Linux.")
    if (result := call(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
