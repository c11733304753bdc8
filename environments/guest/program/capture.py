"""Sends the workspace as a tree (see `wire`). Each step starts from an open folder, and follows no link."""

import os
import stat
from collections.abc import Sequence
from urllib.parse import quote

from . import files, sparse
from .link import Link
from .wire import MAX_DEPTH, TREE_HEAD_BYTES, TREE_PIECE_BYTES, Refusal


class Sender:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._entries: list[list[object]] = []
        self._head_bytes, self._data = 0, bytearray()
        self._twins: dict[tuple[int, int], int] = {}

    def send_tree(self, root: bytes) -> None:
        with files.opened(None, root, os.stat(root)) as folder:
            self._add_children(folder, [])
        self._flush()

    def _add_children(self, folder: int, path: list[bytes]) -> None:
        for name in sorted(map(os.fsencode, os.listdir(folder))):
            if len(path) >= MAX_DEPTH:
                raise Refusal("invalid", f"Its folders are nested more than {MAX_DEPTH} deep.")
            try:
                if name not in files.open_drafts:
                    self._add(folder, name, path)
            except (PermissionError, FileNotFoundError) as error:
                place = b"/".join([*path, name]).decode(errors="replace")
                raise Refusal("invalid", f"{place[-200:]} cannot be read: {error.strerror}.") from None

    def _add(self, folder: int, name: bytes, path: list[bytes]) -> None:
        status = os.lstat(name, dir_fd=folder)

        def announce(
            kind: str, size: int = 0, target: str = "", twin: int = 0, holes: Sequence[sparse.Span] = ()
        ) -> None:
            mode, quoted = stat.S_IMODE(status.st_mode), quote(name)
            modified_ns = min(max(status.st_mtime_ns, 0), 2**63 - 1)
            entry: list[object] = [len(path), quoted, kind, mode, modified_ns, size, target, twin]
            self._entries.append([*entry, holes] if holes else entry)
            self._head_bytes += len(quoted) + len(target) + 40 * len(holes) + 80
            if self._head_bytes >= TREE_HEAD_BYTES:
                self._flush()

        inode = status.st_dev, status.st_ino
        if stat.S_ISLNK(status.st_mode):
            announce("link", target=quote(os.readlink(name, dir_fd=folder)))
        elif stat.S_ISDIR(status.st_mode):
            announce("folder")
            with files.opened(folder, name, status) as inner:
                self._add_children(inner, [*path, name])
        elif inode in self._twins:
            announce("twin", twin=self._twins[inode])
        elif stat.S_ISREG(status.st_mode):
            if status.st_nlink > 1:
                self._twins[inode] = len(self._twins) + 1
            with files.opened(folder, name, status) as file:
                holes = sparse.holes_of(file)
                size = status.st_size - sum(length for _, length in holes)
                announce("file", size, twin=self._twins.get(inode, 0), holes=holes)
                for offset, length in sparse.data_spans(size, holes):
                    self._add_content(file, offset, length)

    def _add_content(self, file: int, offset: int, left: int) -> None:
        os.lseek(file, offset, os.SEEK_SET)
        while left:
            if not (piece := os.read(file, min(left, TREE_PIECE_BYTES - len(self._data)))):
                raise Refusal("invalid", "A file shrank while it was being read.")
            left -= len(piece)
            self._data += piece
            if len(self._data) == TREE_PIECE_BYTES:
                self._flush()

    def _flush(self) -> None:
        self._link.send({"entries": self._entries}, self._data)
        self._entries, self._head_bytes, self._data = [], 0, bytearray()
