"""The calls that read, write and delete one file. Paths are percent-encoded, so that any name fits in JSON.

A path is relative to a root: WORKSPACE, VOLUME, any volume's own variable, or ANYWHERE. The security boundary
is the sandbox, since the guest sees only what its commands see. The checks here only keep a caller from
following a symlink to a file that it did not mean, and ANYWHERE skips them.
"""

import heapq
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO
from urllib.parse import quote, unquote_to_bytes

from . import accounts, credentials, volumes
from . import labels as file_labels
from .channel import Channel
from .wire import ANYWHERE, CHUNK_BYTES, CallError, JsonObject

ROOTS = ("WORKSPACE", "VOLUME")
DRAFT_PREFIX = b".kimo-upload-"
FILE_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
NOT_FILE_OR_FOLDER = "The path is neither a file nor a folder."

# The names of the temporary files of uploads in progress. Listings and captures leave them out.
open_drafts: set[bytes] = set()
# Taken for each change to files, and by a capture: freezing the pod does not stop the guest's own writes.
write_lock = threading.Lock()


def get_file(channel: Channel, root: str, path: str, after: str, limit: int) -> None:
    """Send a file's entry and then its content, or up to `limit` of a folder's entries past `after`."""
    full_path = _resolve(root, path)
    entry = describe_entry(full_path, status := os.lstat(full_path))
    with open_readable(None, full_path, status) as descriptor:
        entry["size"] = os.fstat(descriptor).st_size
        if entry["type"] == "folder":
            channel.send({"entry": entry, **_list_page(full_path, unquote_to_bytes(after), limit)})
            return
        if entry["type"] != "file":
            raise CallError("invalid", NOT_FILE_OR_FOLDER)
        if not entry["size"] and (content := _read_unsized(descriptor)):
            channel.send({"entry": entry | {"size": len(content)}})
            channel.send({}, content)
            return
        channel.send({"entry": entry})
        remaining = entry["size"]
        while remaining and (chunk := os.read(descriptor, min(remaining, CHUNK_BYTES))):
            channel.send({}, chunk)
            remaining -= len(chunk)
        channel.send({})


@contextmanager
def open_readable(folder_fd: int | None, name: bytes, status: os.stat_result) -> Iterator[int]:
    """Yield a read-only descriptor. If this user owns the entry but may not read it, allow that meanwhile."""
    mode, read_bits = stat.S_IMODE(status.st_mode), 0o500 if stat.S_ISDIR(status.st_mode) else 0o400
    reads_all = os.geteuid() == 0 and credentials.CAP_DAC_OVERRIDE in credentials.EFFECTIVE
    if is_unreadable := mode & read_bits != read_bits and status.st_uid == os.geteuid() and not reads_all:
        os.chmod(name, mode | read_bits, dir_fd=folder_fd)
    try:
        # Without O_NONBLOCK, opening a FIFO would wait for a writer.
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder_fd)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
    finally:
        if is_unreadable:
            os.chmod(name, mode, dir_fd=folder_fd)


def put_file(channel: Channel, root: str, path: str, mode: int | None, labels: dict[str, str]) -> None:
    """Receive a file into a draft, move it to `path` once it is complete, and send its entry.

    `mode` defaults to the old file's, or 644. Under ANYWHERE, an existing file is overwritten in place.
    """
    full_path = _resolve(root, path)
    if os.path.isdir(full_path):
        raise CallError("invalid", "The path is a folder.")
    is_in_place = root == ANYWHERE and os.path.exists(full_path)
    if is_in_place and not os.path.isfile(full_path):
        raise CallError("invalid", NOT_FILE_OR_FOLDER)
    with suppress(FileExistsError):  # Opening the draft then raises the better error.
        os.makedirs(os.path.dirname(full_path), exist_ok=True)
    with suppress(FileNotFoundError):
        mode = stat.S_IMODE(os.stat(full_path).st_mode) if mode is None else mode
    name = DRAFT_PREFIX + os.urandom(8).hex().encode()
    with open(draft := os.path.join(os.path.dirname(full_path), name), "x+b") as file:
        open_drafts.add(name)
        try:
            file_labels.replace(file.fileno(), labels)
            channel.send({})
            while chunk := channel.receive()[1]:
                file.write(chunk)
            file.flush()
            os.fchmod(file.fileno(), 0o644 if mode is None else mode)
            os.fsync(file.fileno())  # Otherwise a power cut could leave an empty file for the old one.
            with write_lock:
                if is_in_place:  # As a command would write, so that a process with it open sees the change.
                    _overwrite(full_path, file, labels)
                    os.unlink(draft)
                else:
                    os.replace(draft, full_path)
        except BaseException:
            os.unlink(draft)
            raise
        finally:
            open_drafts.remove(name)
        channel.send({"entry": describe_entry(full_path, os.fstat(file.fileno()))})


def _overwrite(full_path: bytes, draft: BinaryIO, labels: dict[str, str]) -> None:
    """Copy the draft's content into an existing file. If root was named as the writer, it gets the file."""
    with open(full_path, "wb") as file:
        if (account := accounts.current()) and account.name and account.uid == 0:
            os.fchown(file.fileno(), 0, account.gid)
        draft.seek(0)
        shutil.copyfileobj(draft, file, CHUNK_BYTES)
        file_labels.replace(file.fileno(), labels)


def put_link(channel: Channel, root: str, path: str, target: str) -> None:
    """Make a symlink to `target`, atomically replacing any file or symlink, and send its entry."""
    folder, _, name = path.rpartition("/")
    full_path = os.path.join(parent := _resolve(root, folder), unquote_to_bytes(name))
    os.makedirs(parent, exist_ok=True)
    draft = os.path.join(parent, DRAFT_PREFIX + os.urandom(8).hex().encode())
    with write_lock:
        os.symlink(unquote_to_bytes(target), draft)
        try:
            os.replace(draft, full_path)
        except OSError:
            os.unlink(draft)
            raise
    channel.send({"entry": describe_entry(full_path, os.lstat(full_path)) | {"link": target}})


def delete_file(channel: Channel, root: str, path: str) -> None:
    """Delete a file, a whole folder, or a symlink (not its target), and send the entry that it had."""
    folder, _, name = path.rpartition("/")
    if root == ANYWHERE:
        full_path = resolve_removable(path)
    elif name:
        full_path = os.path.join(_resolve(root, folder), unquote_to_bytes(name))
    else:
        raise CallError(
            "invalid", f"The {'workspace' if root == 'WORKSPACE' else 'volume'} itself cannot be deleted."
        )
    entry = describe_entry(full_path, os.lstat(full_path))
    with write_lock:
        if entry["type"] == "folder":
            remove_folder(full_path)
        else:
            os.unlink(full_path)
    channel.send({"entry": entry})


def remove_folder(full_path: bytes) -> None:
    """Remove a folder recursively, even if it has read-only subfolders."""
    try:
        shutil.rmtree(full_path)
    except PermissionError:  # Some tools make their folders read-only.
        os.chmod(full_path, 0o700)
        for parent, names, _ in os.walk(full_path):
            for folder in (os.path.join(parent, name) for name in names):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
        shutil.rmtree(full_path)


def home_folder() -> bytes:
    """Return the home of the user for whom this thread acts. The default user's is the workspace's alias."""
    if (account := accounts.current()) and account.home:
        return os.fsencode(account.home)
    return _workspace_alias()


def _workspace_alias() -> bytes:
    return os.environb.get(b"WORKSPACE_ALIAS") or os.environb[b"WORKSPACE"]


def expand_path(path: bytes) -> bytes:
    """Return the absolute path, with the user's home as `~` and as cwd. Symlinks before `..` are resolved."""
    if path == b"~" or path.startswith(b"~/"):
        path = b"." + path[1:]
    before, separator, after = os.path.join(home_folder(), path, b"").rpartition(b"/../")
    if separator:
        after = os.path.join(os.path.realpath(before + separator), after.lstrip(b"/"))
    return os.path.normpath(after)


def expand_quoted(path: str) -> bytes:
    """Return the absolute path for a percent-encoded one, with the user's home as `~` and as cwd."""
    return expand_path(unquote_to_bytes(path))


def resolve_removable(path: str) -> bytes:
    """Return the absolute path for a quoted one. Raises if it is the workspace, or a folder above that."""
    full_path = expand_quoted(path)
    if not os.path.islink(full_path) and any(
        (os.path.realpath(workspace) + b"/").startswith(os.path.realpath(full_path).rstrip(b"/") + b"/")
        for workspace in (_workspace_alias(), os.environb[b"WORKSPACE"])
    ):
        raise CallError("invalid", "The workspace itself cannot be moved or deleted.")
    return full_path


def _read_unsized(descriptor: int) -> bytes:
    """Return up to about 1 MiB of a file that reports a size of 0, as those in /proc do."""
    content = b""
    while len(content) < 4 * CHUNK_BYTES and (chunk := os.read(descriptor, CHUNK_BYTES)):
        content += chunk
    return content


def _resolve(root: str, path: str) -> bytes:
    """Return the real path of a quoted path under `root`. Unless that is ANYWHERE, it must stay in ROOTS."""
    if root == ANYWHERE:
        return os.path.realpath(expand_quoted(path))
    if root not in ROOTS:
        return volumes.resolve(root, path)
    roots = {name: os.path.realpath(os.environb[name.encode()]) for name in ROOTS if name in os.environ}
    if root not in roots:
        raise CallError("invalid", f"There is no {root.lower()} here.")
    full_path = os.path.realpath(os.path.join(roots[root], unquote_to_bytes(path)))
    if not any((full_path + b"/").startswith(each + b"/") for each in roots.values()):
        raise CallError("invalid", f"A link leads out of the {root.lower()}.")
    return full_path


def _list_page(folder: bytes, after: bytes, limit: int) -> JsonObject:
    """Return the first `limit` entries whose names sort past `after`, and the next page's cursor, `last`."""
    with os.scandir(folder) as listing:
        candidates = (each.name for each in listing if each.name > after)
        names = heapq.nsmallest(limit + 1, (name for name in candidates if name not in open_drafts))
    entries = []
    for name in names[:limit]:
        with suppress(FileNotFoundError):
            entry = describe_entry(name, os.lstat(full_path := os.path.join(folder, name)))
            if entry["type"] == "link":
                entry["link"] = quote(os.readlink(full_path))
            entries.append(entry)
    return {"entries": entries, "last": quote(names[limit - 1]) if len(names) > limit else ""}


def describe_entry(full_path: bytes, status: os.stat_result) -> JsonObject:
    return {
        "name": quote(os.path.basename(full_path)),
        "type": FILE_TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "modified": min(max(status.st_mtime, 0), 2**37),
    }
