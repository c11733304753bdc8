"""Sends the workspace as a tree (see `wire`). Entries are opened through their folder, never a symlink."""

import os
import stat
import time
from collections.abc import Callable, Sequence
from urllib.parse import quote

from . import accounts, files, labels, sparse, volumes
from .channel import Channel
from .wire import HARD_LINK, MAX_DEPTH, TREE_CHUNK_BYTES, TREE_HEADER_BYTES, CallError


def send_workspace(channel: Channel, timeout_s: float, set_frozen: Callable[[bool], None]) -> None:
    """Send $WORKSPACE as a tree, with file changes blocked and the pod frozen until it is sent or fails."""
    channel.socket.settimeout(timeout_s)
    with files.write_lock:
        began = time.monotonic()
        try:
            set_frozen(True)
            TreeSender(channel).send_tree(os.path.realpath(os.environb[b"WORKSPACE"]))
        finally:
            set_frozen(False)
    channel.send({"is_last": True, "frozen_ms": round((time.monotonic() - began) * 1000)})


class TreeSender:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._entries: list[list[object]] = []
        self._header_bytes, self._data = 0, bytearray()
        self._hard_links: dict[tuple[int, int], int] = {}
        self._own_uids: set[int] = set()
        self._volume_roots = volumes.identify_roots()

    def send_tree(self, root: bytes) -> None:
        """Send everything under `root`. The caller sends the final frame, which has `is_last`."""
        status = os.stat(root)
        # A helper pod has become the workspace's owner. Some storage shows one owner for every file.
        self._own_uids = {accounts.DEFAULT_IDS[0] if accounts.DECLARED_IDS else os.geteuid()}
        self._own_uids |= {status.st_uid} - {0}
        with files.open_readable(None, root, status) as folder_fd:
            self._add_children(folder_fd, [])
        self._flush()

    def _add_children(self, folder_fd: int, parents: list[bytes]) -> None:
        """Add a folder's entries by name, except uploads in progress. Raises if unreadable or too deep."""
        for name in sorted(map(os.fsencode, os.listdir(folder_fd))):
            if len(parents) >= MAX_DEPTH:
                raise CallError("invalid", f"The folders are nested more than {MAX_DEPTH} deep.")
            try:
                if name not in files.open_drafts:
                    self._add_entry(folder_fd, name, parents)
            except (PermissionError, FileNotFoundError) as error:
                shown_path = b"/".join([*parents, name]).decode(errors="replace")
                raise CallError("invalid", f"{shown_path[-200:]} cannot be read: {error.strerror}.") from None

    def _add_entry(self, folder_fd: int, name: bytes, parents: list[bytes]) -> None:
        """Add a symlink, a hard link, or a file or folder with its content. Other types are skipped."""
        status = os.lstat(name, dir_fd=folder_fd)

        def append_entry(
            kind: str,
            size: int = 0,
            target: str = "",
            link_number: int = 0,
            holes: Sequence[sparse.Span] = (),
            found_labels: dict[str, str] | None = None,
        ) -> None:
            """Buffer the entry, and send a frame once the header's estimated size reaches the limit."""
            mode, quoted_name = stat.S_IMODE(status.st_mode), quote(name)
            modified_ns = min(max(status.st_mtime_ns, 0), 2**63 - 1)
            entry: list[object] = [
                len(parents),
                quoted_name,
                kind,
                mode,
                modified_ns,
                size,
                target,
                link_number,
            ]
            owner = None if status.st_uid in self._own_uids else [status.st_uid, status.st_gid]
            optional = [holes, owner, found_labels or {}]
            self._entries.append(entry + optional if any(optional) else entry)
            self._header_bytes += sum(len(key + value) + 8 for key, value in (found_labels or {}).items())
            self._header_bytes += len(quoted_name) + len(target) + 40 * len(holes) + 80
            if self._header_bytes >= TREE_HEADER_BYTES:
                self._flush()

        inode = status.st_dev, status.st_ino
        if stat.S_ISLNK(status.st_mode):
            append_entry("link", target=quote(os.readlink(name, dir_fd=folder_fd)))
        elif inode in self._volume_roots:
            append_entry("folder")
        elif stat.S_ISDIR(status.st_mode):
            with files.open_readable(folder_fd, name, status) as child_fd:
                append_entry("folder", found_labels=labels.read(child_fd))
                self._add_children(child_fd, [*parents, name])
        elif inode in self._hard_links:
            append_entry(HARD_LINK, link_number=self._hard_links[inode])
        elif stat.S_ISREG(status.st_mode):
            if status.st_nlink > 1:
                self._hard_links[inode] = len(self._hard_links) + 1
            with files.open_readable(folder_fd, name, status) as file_fd:
                holes = sparse.find_holes(file_fd)
                size = status.st_size - sum(length for _, length in holes)
                number = self._hard_links.get(inode, 0)
                append_entry("file", size, link_number=number, holes=holes, found_labels=labels.read(file_fd))
                for offset, length in sparse.data_spans(size, holes):
                    self._add_content(file_fd, offset, length)

    def _add_content(self, file_fd: int, offset: int, remaining: int) -> None:
        """Buffer `remaining` bytes of the file from `offset`, sending each frame that fills."""
        os.lseek(file_fd, offset, os.SEEK_SET)
        while remaining:
            if not (chunk := os.read(file_fd, min(remaining, TREE_CHUNK_BYTES - len(self._data)))):
                raise CallError("invalid", "A file shrank while it was being read.")
            remaining -= len(chunk)
            self._data += chunk
            if len(self._data) == TREE_CHUNK_BYTES:
                self._flush()

    def _flush(self) -> None:
        """Send the buffered entries and data as one frame."""
        self._channel.send({"entries": self._entries}, self._data)
        self._entries, self._header_bytes, self._data = [], 0, bytearray()
