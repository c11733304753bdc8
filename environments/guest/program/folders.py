"""Looking at, moving and making things, wherever a command could. Paths are percent-encoded."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, unquote_to_bytes

from . import files
from .link import Link
from .wire import Head, Refusal


def inspect(link: Link, path: str) -> None:
    try:
        link.send(details_of(files.absolute(unquote_to_bytes(path))))
    except NotADirectoryError:
        raise Refusal("not_found", "A file is in the way.") from None


def walk(link: Link, path: str, depth: int) -> None:
    """By name, each folder before what it holds. Only the first may be a link."""
    link.send_list("entries", _beneath(files.absolute(unquote_to_bytes(path)), depth))


def move(link: Link, path: str, to: str) -> None:
    old, new = files.removable(path), files.absolute(unquote_to_bytes(to))
    os.lstat(old)  # So that no folder is made for what is not there.
    with files.stillness:
        os.makedirs(os.path.dirname(new), exist_ok=True)
        try:
            os.replace(old, new)
        except OSError as error:
            if error.errno != errno.EXDEV or os.path.isdir(new):
                raise
            shutil.move(os.fsdecode(old), os.fsdecode(new))
    link.send(details_of(new))


def make(link: Link, path: str) -> None:
    place = files.absolute(unquote_to_bytes(path))
    try:
        with files.stillness:
            os.makedirs(place)
    except FileExistsError:
        if os.path.isdir(place):
            raise Refusal("exists", "It is there already.") from None
        raise Refusal("invalid", "A file has that name.") from None
    link.send(details_of(place))


def details_of(place: bytes) -> Head:
    status = os.lstat(place)
    details = files.entry_of(place, status) | {"path": quote(place), "labels": _labels(place)}
    details |= {"owner": _name(status.st_uid, os.geteuid()), "group": _name(status.st_gid, os.getegid())}
    if stat.S_ISLNK(status.st_mode):
        details["target"] = quote(os.path.realpath(place))
        with suppress(OSError):
            details["target_type"] = files.entry_of(place, os.stat(place))["type"]
    return details


def _beneath(folder: bytes, depth: int) -> Iterator[Head]:
    for name in sorted(set(os.listdir(folder)) - files.open_drafts):
        with suppress(FileNotFoundError, PermissionError):
            yield (details := details_of(place := os.path.join(folder, name)))
            if depth > 1 and details["type"] == "folder":
                yield from _beneath(place, depth - 1)


def _labels(place: bytes) -> dict[str, str]:
    return {
        quote(os.fsencode(name.removeprefix(files.LABEL_PREFIX))): quote(os.getxattr(place, name))
        for name in files.labels_of(place)
    }


def _name(number: int, own: int) -> str:
    """The image's own list of users would need its C library."""
    return "root" if number == 0 else "user" if number == own else str(number)
