"""Files under a root, which is the workspace or the volume. Paths are percent-encoded, so any name fits.

The sandbox is the boundary: the guest sees only what its commands see. The checks here keep a
caller from following a link to a file that it did not mean. One who names ANYWHERE as the root goes
without them, as a command does.
"""

import heapq
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote, unquote_to_bytes

from .link import Link
from .wire import ANYWHERE, PIECE_BYTES, Head, Refusal

ROOTS = ("WORKSPACE", "VOLUME")
LABEL_PREFIX = "user.kimo."
DRAFT_PREFIX = b".kimo-upload-"
TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}

open_drafts: set[bytes] = set()
# A capture holds it, since the guest's own writes are not frozen with the processes.
stillness = threading.Lock()


def get(link: Link, root: str, path: str, after: str, limit: int) -> None:
    """A folder's entries, or a file's entry and then its bytes."""
    place = _resolve(root, path)
    entry = entry_of(place, status := os.lstat(place))
    with opened(None, place, status) as descriptor:
        entry["size"] = os.fstat(descriptor).st_size
        if entry["type"] == "folder":
            link.send({"entry": entry, **_list(place, unquote_to_bytes(after), limit)})
            return
        if entry["type"] != "file":
            raise Refusal("invalid", "It is neither a file nor a folder.")
        if not entry["size"] and (content := _read_unsized(descriptor)):
            link.send({"entry": entry | {"size": len(content)}})
            link.send({}, content)
            return
        link.send({"entry": entry})
        left = entry["size"]
        while left and (piece := os.read(descriptor, min(left, PIECE_BYTES))):
            link.send({}, piece)
            left -= len(piece)
        link.send({})


@contextmanager
def opened(folder: int | None, name: bytes, status: os.stat_result) -> Iterator[int]:
    """Open a file or a folder for reading. What its owner may not read is made readable for that long."""
    mode, needed = stat.S_IMODE(status.st_mode), 0o500 if stat.S_ISDIR(status.st_mode) else 0o400
    if is_shut := mode & needed != needed and status.st_uid == os.geteuid():
        os.chmod(name, mode | needed, dir_fd=folder)
    try:
        # Without O_NONBLOCK, opening a FIFO would wait for a writer.
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
    finally:
        if is_shut:
            os.chmod(name, mode, dir_fd=folder)


def put(link: Link, root: str, path: str, mode: int | None, labels: dict[str, str]) -> None:
    """The bytes go to a draft, which takes the name only once the last of them has come."""
    place = _resolve(root, path)
    if os.path.isdir(place):
        raise Refusal("invalid", "It is a folder.")
    if (is_rewritten := root == ANYWHERE and os.path.exists(place)) and not os.path.isfile(place):
        raise Refusal("invalid", "It is neither a file nor a folder.")
    with suppress(FileExistsError):  # Opening the draft then says what is in the way.
        os.makedirs(os.path.dirname(place), exist_ok=True)
    with suppress(FileNotFoundError):
        mode = stat.S_IMODE(os.stat(place).st_mode) if mode is None else mode
    name = DRAFT_PREFIX + os.urandom(8).hex().encode()
    with open(draft := os.path.join(os.path.dirname(place), name), "xb") as file:
        open_drafts.add(name)
        try:
            _set_labels(draft, labels)
            link.send({})
            while piece := link.receive()[1]:
                file.write(piece)
            file.flush()
            os.fchmod(file.fileno(), 0o644 if mode is None else mode)
            os.fsync(file.fileno())  # Or after a power cut, an empty file could replace the old one.
            with stillness:
                _rewrite(place, draft, labels) if is_rewritten else os.replace(draft, place)
        except BaseException:
            os.unlink(draft)
            raise
        finally:
            open_drafts.remove(name)
        link.send({"entry": entry_of(place, os.fstat(file.fileno()))})


def put_link(link: Link, root: str, path: str, target: str) -> None:
    """Make a symbolic link, in the place of any file or link of that name."""
    folder, _, name = path.rpartition("/")
    place = os.path.join(parent := _resolve(root, folder), unquote_to_bytes(name))
    os.makedirs(parent, exist_ok=True)
    draft = os.path.join(parent, DRAFT_PREFIX + os.urandom(8).hex().encode())
    with stillness:
        os.symlink(unquote_to_bytes(target), draft)
        try:
            os.replace(draft, place)
        except OSError:
            os.unlink(draft)
            raise
    link.send({"entry": entry_of(place, os.lstat(place)) | {"link": target}})


def delete(link: Link, root: str, path: str) -> None:
    """A folder goes with all that it holds. A link goes, and not what it leads to."""
    folder, _, name = path.rpartition("/")
    if root == ANYWHERE:
        place = removable(path)
    elif name:
        place = os.path.join(_resolve(root, folder), unquote_to_bytes(name))
    else:
        raise Refusal("invalid", f"The {root.lower()} itself cannot be deleted.")
    entry = entry_of(place, os.lstat(place))
    with stillness:
        remove_folder(place) if entry["type"] == "folder" else os.unlink(place)
    link.send({"entry": entry})


def remove_folder(place: bytes) -> None:
    try:
        shutil.rmtree(place)
    except PermissionError:  # Some tools make their folders read-only.
        os.chmod(place, 0o700)
        for parent, names, _ in os.walk(place):
            for folder in (os.path.join(parent, name) for name in names):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)
        shutil.rmtree(place)


def home() -> bytes:
    """The workspace, by its other name if it has one."""
    return os.environb.get(b"WORKSPACE_ALIAS") or os.environb[b"WORKSPACE"]


def absolute(path: bytes) -> bytes:
    """As a shell at home would take it."""
    if path == b"~" or path.startswith(b"~/"):
        path = b"." + path[1:]
    before, up, after = os.path.join(home(), path, b"").rpartition(b"/../")
    return os.path.normpath(os.path.join(os.path.realpath(before + up), after.lstrip(b"/")) if up else after)


def removable(path: str) -> bytes:
    place = absolute(unquote_to_bytes(path))
    if not os.path.islink(place) and any(
        (os.path.realpath(kept) + b"/").startswith(os.path.realpath(place).rstrip(b"/") + b"/")
        for kept in (home(), os.environb[b"WORKSPACE"])
    ):
        raise Refusal("invalid", "The workspace itself cannot be moved or deleted.")
    return place


def labels_of(place: bytes) -> list[str]:
    with suppress(OSError, AttributeError):  # Not every disk has extended attributes, nor every system.
        return [name for name in os.listxattr(place) if name.startswith(LABEL_PREFIX)]
    return []


def _set_labels(place: bytes, labels: dict[str, str]) -> None:
    for name in labels_of(place):
        os.removexattr(place, name)
    for label, value in labels.items():
        os.setxattr(place, LABEL_PREFIX + label, value.encode())


def _rewrite(place: bytes, draft: bytes, labels: dict[str, str]) -> None:
    """As a command would, so that whoever has it open sees the change."""
    shutil.copyfile(draft, place)
    _set_labels(place, labels)
    os.unlink(draft)


def _read_unsized(descriptor: int) -> bytes:
    """A file in /proc says that it is empty."""
    content = b""
    while len(content) < 4 * PIECE_BYTES and (piece := os.read(descriptor, PIECE_BYTES)):
        content += piece
    return content


def _resolve(root: str, path: str) -> bytes:
    if root == ANYWHERE:
        return os.path.realpath(absolute(unquote_to_bytes(path)))
    roots = {name: os.path.realpath(os.environb[name.encode()]) for name in ROOTS if name in os.environ}
    if root not in roots:
        raise Refusal("invalid", f"There is no {root.lower()} here.")
    place = os.path.realpath(os.path.join(roots[root], unquote_to_bytes(path)))
    if not any((place + b"/").startswith(each + b"/") for each in roots.values()):
        raise Refusal("invalid", f"A link leads out of the {root.lower()}.")
    return place


def _list(folder: bytes, after: bytes, limit: int) -> Head:
    with os.scandir(folder) as listing:
        later = (each.name for each in listing if each.name > after)
        names = heapq.nsmallest(limit + 1, (name for name in later if name not in open_drafts))
    entries = []
    for name in names[:limit]:
        with suppress(FileNotFoundError):
            entry = entry_of(name, os.lstat(place := os.path.join(folder, name)))
            entries.append(entry | {"link": quote(os.readlink(place))} if entry["type"] == "link" else entry)
    return {"entries": entries, "last": quote(names[limit - 1]) if len(names) > limit else ""}


def entry_of(place: bytes, status: os.stat_result) -> Head:
    return {
        "name": quote(os.path.basename(place)),
        "type": TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "modified": min(max(status.st_mtime, 0), 2**37),
    }
