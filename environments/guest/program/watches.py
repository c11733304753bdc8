"""What changes in a folder, from inotify."""

import os
import select
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, unquote_to_bytes

from . import files, folders
from .link import Link
from .wire import Head, Refusal

MAX_WATCHES = 32
MAX_UNREAD = 10_000
ABANDONED_AFTER_S = 600

# As in <sys/inotify.h>.
EVENT = struct.Struct("iIII")
MOVED_FROM, MOVED_TO, OVERFLOW, IGNORED, IS_FOLDER = 0x40, 0x80, 0x4000, 0x8000, 0x40000000
KINDS = {
    0x2: "write",
    0x4: "chmod",
    MOVED_FROM: "rename",
    MOVED_TO: "create",
    0x100: "create",
    0x200: "remove",
}

_watches: dict[str, "Watch"] = {}
_lock = threading.Lock()


def begin(link: Link, id: str, path: str, recursive: bool, with_entries: bool) -> None:
    with _lock:
        if len(_watches) >= MAX_WATCHES:
            idlest = min(_watches, key=lambda each: _watches[each].asked_at)
            if time.monotonic() - _watches[idlest].asked_at < ABANDONED_AFTER_S:
                raise Refusal("invalid", f"There can be {MAX_WATCHES} watches at once. Stop one first.")
            _watches.pop(idlest).stop()
        _watches[id] = Watch(files.absolute(unquote_to_bytes(path)), recursive, with_entries)
    link.send({})


def changes(link: Link, id: str, wait_s: float) -> None:
    """All since the last call."""
    link.send_list("changes", _find(id).take(wait_s))


def end(link: Link, id: str) -> None:
    with _lock:
        _find(id).stop()
        del _watches[id]
    link.send({})


def _find(id: str) -> "Watch":
    if watch := _watches.get(id):
        return watch
    raise Refusal("not_found", "There is no such watch.")


class Watch:
    def __init__(self, root: bytes, recursive: bool, with_entries: bool) -> None:
        os.scandir(root).close()  # It must be a folder.
        self.asked_at = time.monotonic()
        self._root, self._recursive, self._with_entries = root, recursive, with_entries
        self._folders: dict[int, bytes] = {}
        self._unread: list[Head] = []
        self._news = threading.Condition()
        self._problem, self._upload = "", 0
        self._inotify = _libc("inotify_init1", os.O_CLOEXEC)
        try:
            self._add(root)
            self._stopped, self._stop = os.pipe()
        except BaseException:
            os.close(self._inotify)
            raise
        threading.Thread(target=self._listen, daemon=True).start()

    def take(self, wait_s: float) -> list[Head]:
        self.asked_at = time.monotonic()
        with self._news:
            self._news.wait_for(lambda: self._unread or self._problem, wait_s)
            if self._problem and not self._unread:
                raise Refusal("conflict", f"Changes have been missed. {self._problem}.")
            taken, self._unread = self._unread, []
        return taken

    def stop(self) -> None:
        os.close(self._stop)

    def _add(self, top: bytes) -> list[bytes]:
        """Returns what it found beneath."""
        self._folders[_libc("inotify_add_watch", self._inotify, top, sum(KINDS))] = top
        found = []
        for name in sorted(os.listdir(top)) if self._recursive else ():
            found.append(place := os.path.join(top, name))
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                found += self._add(place) if os.path.isdir(place) and not os.path.islink(place) else []
        return found

    def _listen(self) -> None:
        poll = select.poll()
        for descriptor in (self._inotify, self._stopped):
            poll.register(descriptor, select.POLLIN)
        while not self._problem and self._stopped not in dict(poll.poll()):
            with self._news:
                try:
                    for event in _events(os.read(self._inotify, 2**16)):
                        self._hear(*event)
                except (OSError, Refusal, RecursionError) as problem:
                    self._problem = str(problem).rstrip(".")
                self._news.notify_all()
        os.close(self._inotify)
        os.close(self._stopped)

    def _hear(self, watched: int, mask: int, cookie: int, name: bytes) -> None:
        if mask & OVERFLOW:
            raise Refusal("conflict", "They came faster than they could be read")
        if mask & IGNORED:
            self._folders.pop(watched, None)
        if name.startswith(files.DRAFT_PREFIX):
            self._upload = cookie if mask & MOVED_FROM else self._upload
        elif name and watched in self._folders and (kind := KINDS.get(mask & ~IS_FOLDER)):
            self._tell(kind, place := os.path.join(self._folders[watched], name))
            if mask & MOVED_TO and cookie == self._upload:  # Its draft was written under another name.
                self._tell("write", place)
            if mask & IS_FOLDER and self._recursive:
                self._follow_folder(kind, place)

    def _follow_folder(self, kind: str, place: bytes) -> None:
        if kind == "rename":
            inside = {key for key, path in self._folders.items() if (path + b"/").startswith(place + b"/")}
            self._folders = {key: path for key, path in self._folders.items() if key not in inside}
        elif kind == "create":  # It may have been filled before it was watched.
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                for early in self._add(place):
                    self._tell("create", early)

    def _tell(self, kind: str, place: bytes) -> None:
        if len(self._unread) >= MAX_UNREAD:
            raise Refusal("conflict", f"More than {MAX_UNREAD} were waiting to be read")
        if os.path.basename(place).startswith(files.DRAFT_PREFIX):
            return
        change: Head = {"kind": kind, "path": quote(os.path.relpath(place, self._root))}
        with suppress(OSError):
            if self._with_entries and kind not in ("remove", "rename"):
                change["entry"] = folders.details_of(place)
        if kind != "write" or self._unread[-1:] != [change]:
            self._unread.append(change)


def _events(data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    at = 0
    while at < len(data):
        watched, mask, cookie, length = EVENT.unpack_from(data, at)
        at += EVENT.size + length
        yield watched, mask, cookie, data[at - length : at].rstrip(b"\0")


def _libc(function: str, *arguments: object) -> int:
    import ctypes  # Only a guest that watches pays for it.

    if not (call := getattr(ctypes.CDLL(None, use_errno=True), function, None)):
        raise Refusal("invalid", "Watching needs Linux.")
    if (result := call(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
