"""The init container that waits for Kimo to send a snapshot, restores it into the workspace, and exits.

The tree is assembled in a draft folder, so an interrupted transfer leaves no partial file. Files that the
workspace already has are kept. Other users keep their files only in a pod that can have such users.
"""

import os
import socket
import stat
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from . import accounts, files, labels, owners, server, sparse
from .channel import Channel
from .wire import HARD_LINK, CallError

RECEIVE_TIMEOUT_S = 60
FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
NEW_FILE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL

_transfer_lock = threading.Lock()


class Attributes(NamedTuple):
    """What a file or a folder is given once it is complete."""

    mode: int
    modified_ns: int
    owner: list[int] | None = None
    labels: dict[str, str] | None = None


def main(subfolder: str = "") -> None:
    """Accept connections until one has filled the workspace, or its `subfolder`, and exit the process."""
    listener, token = server.listen_on_pod_port()
    accounts.claim_workspace()
    owners.become(*accounts.DEFAULT_IDS)
    os.makedirs(folder := os.fsencode(os.path.join(os.environ["WORKSPACE"], subfolder)), exist_ok=True)
    while True:
        server.start_thread(_handle_transfer, listener.accept()[0], token, folder)


def _handle_transfer(connection: socket.socket, token: str, folder: bytes) -> None:
    """Restore the snapshot that a connection sends into `folder`, and exit the process: 0, or 1 on an error.

    Return instead if the connection fails, or if another transfer is in progress.
    """
    with connection, suppress(OSError):
        channel = Channel(connection)
        channel.authenticate(token)
        channel.socket.settimeout(RECEIVE_TIMEOUT_S)
        snapshot_id = channel.receive()[0]["snapshot"]
        if not _transfer_lock.acquire(blocking=False):
            channel.send({"error": "conflict", "message": "Another transfer is under way."})
            return
        try:
            channel.send({})
            fill_workspace(channel, folder, f".kimo-{snapshot_id}".encode())
        except (ConnectionError, TimeoutError):
            pass  # Kimo will retry the transfer.
        except (OSError, CallError) as error:
            print(getattr(error, "strerror", None) or error, file=sys.stderr, flush=True)
            os._exit(1)
        else:
            with suppress(OSError):
                channel.send({})
            os._exit(0)
        finally:
            _transfer_lock.release()


def fill_workspace(channel: Channel, workspace: bytes, draft_name: bytes) -> None:
    """Receive a tree, and add to the workspace the entries that it does not have yet."""
    _move_missing(receive_tree(channel, draft := os.path.join(workspace, draft_name)), workspace)
    files.remove_folder(draft)


def receive_tree(channel: Channel, draft: bytes) -> bytes:
    """Receive a tree into a new folder inside `draft`, which is emptied first, and return that folder."""
    with suppress(FileNotFoundError):
        files.remove_folder(draft)
    tree, hard_links = os.path.join(draft, b"tree"), os.path.join(draft, b"hard-links")
    for folder in (tree, hard_links):
        os.makedirs(folder)
    _write_tree(TreeReader(channel), tree, hard_links)
    return tree


class TreeReader:
    """Reads the frames of a tree as two streams: the entries, and the files' content."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._has_ended = channel, False
        self._entries: deque[list[Any]] = deque()
        self._data: deque[memoryview] = deque()

    def read_entries(self) -> Iterator[list[Any]]:
        """Yield the tree's entries, receiving frames as needed, until the last frame is used up."""
        while self._entries or not self._has_ended:
            if self._entries:
                yield self._entries.popleft()
            else:
                self._receive_frame()

    def read_content(self, remaining: int) -> Iterator[memoryview]:
        """Yield the next `remaining` bytes of file content in chunks, receiving frames as needed."""
        while remaining:
            while not self._data:
                self._receive_frame()
            chunk = self._data.popleft()
            if len(chunk) > remaining:
                self._data.appendleft(chunk[remaining:])
            yield chunk[:remaining]
            remaining -= min(remaining, len(chunk))

    def _receive_frame(self) -> None:
        """Buffer the next frame's entries and data. Raises if it is an error, or if the tree has ended."""
        if self._has_ended:
            raise CallError("invalid", "The snapshot ends in the middle of a file.")
        header, data = self._channel.receive()
        if "error" in header:
            raise CallError(header["error"], header["message"])
        self._entries += header.get("entries", ())
        if data:
            self._data.append(memoryview(data))
        self._has_ended = header.get("is_last", False)


def _write_tree(reader: TreeReader, tree: bytes, hard_links: bytes) -> None:
    """Create the reader's entries under `tree`. A folder gets its mode and time once it is complete.

    A file with several names is also linked into `hard_links` by number, where its other names find it.
    """
    open_folders = [(os.open(tree, FOLDER_FLAGS), Attributes(0o700, 0))]

    def close_down_to(depth: int) -> None:
        """Finish the deepest open folders, until only `depth` of them are open."""
        while len(open_folders) > depth:
            _finish_entry(*open_folders.pop())

    try:
        for entry in reader.read_entries():
            depth, quoted_name, kind, mode, modified_ns, size, target, link_number, *optional = entry
            attributes = Attributes(mode, modified_ns, *optional[1:3])
            close_down_to(depth + 1)
            folder, name = open_folders[depth][0], unquote_to_bytes(quoted_name)
            if kind == "folder":
                os.mkdir(name, dir_fd=folder)
                open_folders.append((os.open(name, FOLDER_FLAGS, dir_fd=folder), attributes))
            elif kind == "link":
                os.symlink(unquote_to_bytes(target), name, dir_fd=folder)
                os.utime(name, ns=(modified_ns, modified_ns), dir_fd=folder, follow_symlinks=False)
                if attributes.owner and accounts.DECLARED_IDS:
                    with suppress(OSError):
                        os.chown(name, *attributes.owner, dir_fd=folder, follow_symlinks=False)
            elif kind == HARD_LINK:
                os.link(b"%s/%d" % (hard_links, link_number), name, dst_dir_fd=folder)
            else:
                file_fd = os.open(name, NEW_FILE_FLAGS, 0o600, dir_fd=folder)
                try:
                    _write_content(file_fd, reader, size, optional[0] if optional else [])
                finally:
                    _finish_entry(file_fd, attributes)
                if link_number:
                    os.link(name, b"%s/%d" % (hard_links, link_number), src_dir_fd=folder)
    finally:
        close_down_to(0)


def _write_content(file_fd: int, reader: TreeReader, size: int, holes: list[sparse.Span]) -> None:
    """Write the reader's next `size` bytes to the file, leaving the given holes."""
    for offset, length in sparse.data_spans(size, holes):
        if offset:
            os.ftruncate(file_fd, offset)
            os.lseek(file_fd, offset, os.SEEK_SET)
        for chunk in reader.read_content(length):
            while chunk:
                chunk = chunk[os.write(file_fd, chunk) :]


def _finish_entry(descriptor: int, attributes: Attributes) -> None:
    """Give an open file or folder its labels, owner, modification time and mode, and close it.

    Another user's file is never setuid or setgid, since a workload may have forged the snapshot.
    """
    mode = attributes.mode
    labels.restore(descriptor, attributes.labels or {})
    if attributes.owner and stat.S_ISREG(os.fstat(descriptor).st_mode):
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    if attributes.owner and accounts.DECLARED_IDS:
        with suppress(OSError):  # This pod has no such id, so the file stays the default user's.
            os.fchown(descriptor, attributes.owner[0], attributes.owner[1])
    os.utime(descriptor, ns=(attributes.modified_ns, attributes.modified_ns))
    os.fchmod(descriptor, mode)
    os.close(descriptor)


def _move_missing(source: bytes, target: bytes) -> None:
    """Move the entries that `target` lacks there from `source`, merging the folders that both have."""
    for name in os.listdir(source):
        incoming, destination = os.path.join(source, name), os.path.join(target, name)
        status, exists = os.lstat(incoming), os.path.lexists(destination)
        if not stat.S_ISDIR(status.st_mode):
            if not exists:
                os.rename(incoming, destination)
        elif not exists or stat.S_ISDIR(os.lstat(destination).st_mode):
            os.chmod(incoming, 0o700)  # Moving a folder writes to it.
            if exists:
                os.chmod(destination, 0o700)
                _move_missing(incoming, destination)
            else:
                os.rename(incoming, destination)
            os.utime(destination, ns=(status.st_mtime_ns, status.st_mtime_ns))
            os.chmod(destination, stat.S_IMODE(status.st_mode))
