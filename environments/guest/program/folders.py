"""The calls that inspect, list, move and make files and folders at any path. Paths are percent-encoded."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote

from . import accounts, files, labels
from .channel import Channel
from .wire import CallError, JsonObject


def inspect(channel: Channel, path: str) -> None:
    """Send the details of the entry at `path`, without following a final symlink."""
    try:
        channel.send(describe_details(files.expand_quoted(path)))
    except NotADirectoryError:
        raise CallError("not_found", "A part of the path is a file, not a folder.") from None


def walk(channel: Channel, path: str, depth: int) -> None:
    """Send the details of a folder's entries, down to `depth` levels. Only `path` may be a symlink."""
    channel.send_list("entries", _walk(files.expand_quoted(path), depth))


def move(channel: Channel, path: str, to: str) -> None:
    """Move an entry, making missing folders and copying across file systems, and send its new details."""
    source, destination = files.resolve_removable(path), files.expand_quoted(to)
    os.lstat(source)  # Raises for a missing source before any folder is made.
    with files.write_lock:
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        try:
            os.replace(source, destination)
        except OSError as error:
            if error.errno != errno.EXDEV or os.path.isdir(destination):
                raise
            shutil.move(os.fsdecode(source), os.fsdecode(destination))
    channel.send(describe_details(destination))


def make_folder(channel: Channel, path: str) -> None:
    """Make a folder and its parents, and send its details. Raises if the name is taken."""
    full_path = files.expand_quoted(path)
    try:
        with files.write_lock:
            os.makedirs(full_path)
    except FileExistsError:
        if os.path.isdir(full_path):
            raise CallError("exists", "The folder already exists.") from None
        raise CallError("invalid", "A file has that name.") from None
    channel.send(describe_details(full_path))


def describe_details(full_path: bytes) -> JsonObject:
    """Return a file's entry with its path, labels, owner and group, and a symlink's resolved target."""
    status = os.lstat(full_path)
    owner, group = accounts.name_owner(status.st_uid, status.st_gid)
    details = files.describe_entry(full_path, status) | {
        "path": quote(full_path),
        "labels": labels.read(full_path),
        "owner": quote(os.fsencode(owner)),
        "group": quote(os.fsencode(group)),
    }
    if stat.S_ISLNK(status.st_mode):
        details["target"] = quote(os.path.realpath(full_path))
        with suppress(OSError):
            details["target_type"] = files.describe_entry(full_path, os.stat(full_path))["type"]
    return details


def _walk(folder: bytes, depth: int) -> Iterator[JsonObject]:
    """Yield entries' details by name, each folder before its content, skipping what cannot be read."""
    for name in sorted(set(os.listdir(folder)) - files.open_drafts):
        with suppress(FileNotFoundError, PermissionError):
            yield (details := describe_details(full_path := os.path.join(folder, name)))
            if depth > 1 and details["type"] == "folder":
                yield from _walk(full_path, depth - 1)
