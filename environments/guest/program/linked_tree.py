"""A copy of a folder that takes no space, since each of its files is a hard link to the original's."""

import hashlib
import os
import shutil
import stat
from contextlib import ExitStack, suppress

from . import files, sparse
from .wire import TREE_PIECE_BYTES

FOLDER = "folder"


class LinkedTree:
    """Paths are relative to `root`, and never lead through a link. Files are replaced, never written to.

    Its folders can be entered and changed until `restore_folders` gives them their own modes.
    """

    def __init__(self, source: bytes, root: bytes) -> None:
        self.root = root
        self.folders: dict[bytes, os.stat_result] = {}
        """The status that each folder is to have. The root's path is empty."""
        self.others: set[bytes] = set()
        with ExitStack() as reopened:
            unseen = [b""]
            while unseen:
                original = os.path.join(source, path := unseen.pop())
                self.add_folder(path, status := os.lstat(original))
                if not os.access(original, os.R_OK | os.X_OK):
                    os.chmod(original, status.st_mode | 0o500)
                    reopened.callback(os.chmod, original, stat.S_IMODE(status.st_mode))
                for entry in os.scandir(original):
                    if entry.is_dir(follow_symlinks=False):
                        unseen.append(os.path.join(path, entry.name))
                    else:
                        self._link(entry.path, os.path.join(path, entry.name))

    def place(self, path: bytes) -> bytes:
        """Return the whole path of an entry."""
        return os.path.join(self.root, path)

    def signature(self, path: bytes) -> str | None:
        """Return what identifies an entry's type, content and executable bit, or None if there is none."""
        if path not in self.others:
            return FOLDER if path in self.folders else None
        status = os.lstat(place := self.place(path))
        if stat.S_ISLNK(status.st_mode):
            return f"link {hashlib.sha256(os.readlink(place)).hexdigest()}"
        if not stat.S_ISREG(status.st_mode):
            return "other"
        with files.opened(None, place, status) as file:
            return f"{'program' if status.st_mode & 0o100 else 'file'} {_digest(file, status.st_size)}"

    def signatures(self) -> dict[bytes, str]:
        """Return the signature of each entry."""
        return {path: self.signature(path) or "" for path in (*self.folders, *self.others) if path}

    def add_folder(self, path: bytes, status: os.stat_result) -> None:
        os.mkdir(self.place(path), 0o700)
        self.folders[path] = status

    def take(self, other: "LinkedTree", path: bytes) -> None:
        """Move an entry that is no folder here from the other tree."""
        os.rename(other.place(path), self.place(path))
        self.others.add(path)

    def remove(self, path: bytes) -> bool:
        """Remove an entry, unless it is a folder that holds something. Returns whether it is gone."""
        if path in self.others:
            os.unlink(self.place(path))
            self.others.remove(path)
        elif path in self.folders and not os.listdir(self.place(path)):
            os.rmdir(self.place(path))
            del self.folders[path]
        return path not in self.folders

    def restore_folders(self) -> None:
        """Give each folder its owner, time and mode, the deepest first. The root stays open to its owner."""
        for path, status in sorted(self.folders.items(), reverse=True):
            with suppress(PermissionError):  # On Kubernetes there is one user, who may give nothing away.
                os.chown(self.place(path), status.st_uid, status.st_gid)
            os.utime(self.place(path), ns=(status.st_atime_ns, status.st_mtime_ns))
            os.chmod(self.place(path), stat.S_IMODE(status.st_mode) | (0 if path else 0o700))

    def _link(self, original: bytes, path: bytes) -> None:
        try:
            os.link(original, self.place(path), follow_symlinks=False)
        except OSError:  # Not every network disk has hard links.
            shutil.copy2(os.fsdecode(original), os.fsdecode(self.place(path)), follow_symlinks=False)
        self.others.add(path)


def _digest(file: int, size: int) -> str:
    holes = sparse.holes_of(file)
    digest = hashlib.sha256(b"%r\n" % holes)
    for offset, length in sparse.data_spans(size - sum(length for _, length in holes), holes):
        for start in range(offset, offset + length, TREE_PIECE_BYTES):
            digest.update(os.pread(file, min(TREE_PIECE_BYTES, offset + length - start), start))
    return digest.hexdigest()
