"""Runs before anything else in a pod: waits for Kimo to send a tree, fills the workspace, and exits.

The tree is put together in a draft, so a transfer that is cut off leaves no half of a file. What the
workspace has already stays as it is.
"""

import os
import socket
import stat
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote_to_bytes

from . import files, server, sparse
from .link import Link
from .wire import Refusal

SILENCE_S = 60
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

_turn = threading.Lock()


def main(subfolder: str = "") -> None:
    """Fill the workspace, or that folder of it, and exit."""
    listener, token = server.listen_as_pod()
    os.makedirs(folder := os.fsencode(os.path.join(os.environ["WORKSPACE"], subfolder)), exist_ok=True)
    while True:
        threading.Thread(target=_serve, args=(listener.accept()[0], token, folder), daemon=True).start()


def _serve(connection: socket.socket, token: str, folder: bytes) -> None:
    with connection, suppress(OSError):
        link = Link(connection)
        link.admit(token)
        link.wait_at_most(SILENCE_S)
        name = link.receive()[0]["snapshot"]
        if not _turn.acquire(blocking=False):
            link.send({"error": "conflict", "message": "Another transfer is under way."})
            return
        try:
            link.send({})
            fill(link, folder, f".kimo-{name}".encode())
        except (ConnectionError, TimeoutError):
            pass  # Kimo will begin again.
        except (OSError, Refusal) as problem:
            print(getattr(problem, "strerror", None) or problem, file=sys.stderr, flush=True)
            os._exit(1)
        else:
            with suppress(OSError):
                link.send({})
            os._exit(0)
        finally:
            _turn.release()


def fill(link: Link, workspace: bytes, draft_name: bytes) -> None:
    """Receive a tree, and add to the workspace what that does not have yet."""
    _merge(receive(link, draft := os.path.join(workspace, draft_name)), workspace)
    files.remove_folder(draft)


def receive(link: Link, draft: bytes) -> bytes:
    """Receive a tree into a new folder inside `draft`, which is emptied first, and return that folder."""
    with suppress(FileNotFoundError):
        files.remove_folder(draft)
    tree, twins = os.path.join(draft, b"tree"), os.path.join(draft, b"twins")
    for folder in (tree, twins):
        os.makedirs(folder)
    _build(Incoming(link), tree, twins)
    return tree


class Incoming:
    def __init__(self, link: Link) -> None:
        self._link, self._has_ended = link, False
        self._entries: deque[list[Any]] = deque()
        self._data: deque[memoryview] = deque()

    def entries(self) -> Iterator[list[Any]]:
        while self._entries or not self._has_ended:
            if self._entries:
                yield self._entries.popleft()
            else:
                self._receive()

    def content(self, left: int) -> Iterator[memoryview]:
        while left:
            while not self._data:
                self._receive()
            piece = self._data.popleft()
            if len(piece) > left:
                self._data.appendleft(piece[left:])
            yield piece[:left]
            left -= min(left, len(piece))

    def _receive(self) -> None:
        if self._has_ended:
            raise Refusal("invalid", "The snapshot ends in the middle of a file.")
        head, data = self._link.receive()
        if "error" in head:
            raise Refusal(head["error"], head["message"])
        self._entries += head.get("entries", ())
        self._data += [memoryview(data)] if data else []
        self._has_ended = head.get("is_last", False)


def _build(incoming: Incoming, tree: bytes, twins: bytes) -> None:
    """A folder gets its mode and its time last, once nothing more is put in it."""
    open_folders = [(os.open(tree, FOLDER), 0o700, 0)]

    def close_down_to(depth: int) -> None:
        while len(open_folders) > depth:
            _finish(*open_folders.pop())

    try:
        for depth, quoted, kind, mode, modified_ns, size, target, twin, *rest in incoming.entries():
            close_down_to(depth + 1)
            folder, name = open_folders[depth][0], unquote_to_bytes(quoted)
            if kind == "folder":
                os.mkdir(name, dir_fd=folder)
                open_folders.append((os.open(name, FOLDER, dir_fd=folder), mode, modified_ns))
            elif kind == "link":
                os.symlink(unquote_to_bytes(target), name, dir_fd=folder)
                os.utime(name, ns=(modified_ns, modified_ns), dir_fd=folder, follow_symlinks=False)
            elif kind == "twin":
                os.link(b"%s/%d" % (twins, twin), name, dst_dir_fd=folder)
            else:
                file = os.open(name, NEW_FILE, 0o600, dir_fd=folder)
                try:
                    _write(file, incoming, size, rest[0] if rest else [])
                finally:
                    _finish(file, mode, modified_ns)
                if twin:
                    os.link(name, b"%s/%d" % (twins, twin), src_dir_fd=folder)
    finally:
        close_down_to(0)


def _write(file: int, incoming: Incoming, size: int, holes: list[sparse.Span]) -> None:
    for offset, length in sparse.data_spans(size, holes):
        if offset:
            os.ftruncate(file, offset)
            os.lseek(file, offset, os.SEEK_SET)
        for piece in incoming.content(length):
            while piece:
                piece = piece[os.write(file, piece) :]


def _finish(descriptor: int, mode: int, modified_ns: int) -> None:
    os.utime(descriptor, ns=(modified_ns, modified_ns))
    os.fchmod(descriptor, mode)
    os.close(descriptor)


def _merge(source: bytes, target: bytes) -> None:
    for name in os.listdir(source):
        old, new = os.path.join(source, name), os.path.join(target, name)
        status, is_taken = os.lstat(old), os.path.lexists(new)
        if not stat.S_ISDIR(status.st_mode):
            if not is_taken:
                os.rename(old, new)
        elif not is_taken or stat.S_ISDIR(os.lstat(new).st_mode):
            for folder in (old, new) if is_taken else (old,):
                os.chmod(folder, 0o700)  # Moving a folder writes to it.
            _merge(old, new) if is_taken else os.rename(old, new)
            os.utime(new, ns=(status.st_mtime_ns, status.st_mtime_ns))
            os.chmod(new, stat.S_IMODE(status.st_mode))
