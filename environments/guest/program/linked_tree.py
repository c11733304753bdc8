"""A copy of a folder that takes no space, since each of its files is a hard link to the original's."""

import hashlib
import os
import shutil
import stat
from contextlib import ExitStack, suppress

from . import files, sparse
from .wire import TREE_CHUNK_BYTES

FOLDER = "folder"


class LinkedTree:
    """A hard-linked copy of a folder. Its files are shared, so they must be replaced, never written to.

    Paths are relative to `root`, and never lead through a symlink. Folders stay writable until
    `restore_folders` gives them their final modes.
    """

    def __init__(self, source: bytes, root: bytes) -> None:
        """Create the copy of `source` at `root`. Unreadable source folders are made readable meanwhile."""
        self.root = root
        self.folders: dict[bytes, os.stat_result] = {}
        """The owner, times and mode that each folder gets in the end. The root's path is empty."""
        self.non_folders: set[bytes] = set()
        with ExitStack() as restore_modes:
            pending = [b""]
            while pending:
                original = os.path.join(source, path := pending.pop())
                self.add_folder(path, status := os.lstat(original))
                if not os.access(original, os.R_OK | os.X_OK):
                    os.chmod(original, status.st_mode | 0o500)
                    restore_modes.callback(os.chmod, original, stat.S_IMODE(status.st_mode))
                for entry in os.scandir(original):
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(os.path.join(path, entry.name))
                    else:
                        self._link_or_copy(entry.path, os.path.join(path, entry.name))

    def full_path(self, path: bytes) -> bytes:
        return os.path.join(self.root, path)

    def signature(self, path: bytes) -> str | None:
        """Return a string of the entry's type, executable bit and content hash, or None if it is missing."""
        if path not in self.non_folders:
            return FOLDER if path in self.folders else None
        status = os.lstat(full_path := self.full_path(path))
        if stat.S_ISLNK(status.st_mode):
            return f"link {hashlib.sha256(os.readlink(full_path)).hexdigest()}"
        if not stat.S_ISREG(status.st_mode):
            return "other"
        with files.open_readable(None, full_path, status) as file_fd:
            return (
                f"{'program' if status.st_mode & 0o100 else 'file'} {_hash_content(file_fd, status.st_size)}"
            )

    def signatures(self) -> dict[bytes, str]:
        """Return the signature of every entry but the root, by path."""
        return {path: self.signature(path) or "" for path in (*self.folders, *self.non_folders) if path}

    def add_folder(self, path: bytes, status: os.stat_result) -> None:
        """Make a writable folder, and remember the `status` that `restore_folders` will give it."""
        os.mkdir(self.full_path(path), 0o700)
        self.folders[path] = status

    def move_from(self, other: "LinkedTree", path: bytes) -> None:
        """Move a file or symlink from the other tree to the same path in this one."""
        os.rename(other.full_path(path), self.full_path(path))
        self.non_folders.add(path)

    def remove(self, path: bytes) -> None:
        """Remove the entry, unless it is missing or is a folder that is not empty."""
        if path in self.non_folders:
            os.unlink(self.full_path(path))
            self.non_folders.remove(path)
        elif path in self.folders and not os.listdir(self.full_path(path)):
            os.rmdir(self.full_path(path))
            del self.folders[path]

    def restore_folders(self) -> None:
        """Give each folder its owner, time and mode, the deepest first. The root stays open to its owner."""
        for path, status in sorted(self.folders.items(), reverse=True):
            with suppress(PermissionError):  # On Kubernetes there is one user, who may not chown.
                os.chown(self.full_path(path), status.st_uid, status.st_gid)
            os.utime(self.full_path(path), ns=(status.st_atime_ns, status.st_mtime_ns))
            os.chmod(self.full_path(path), stat.S_IMODE(status.st_mode) | (0 if path else 0o700))

    def _link_or_copy(self, original: bytes, path: bytes) -> None:
        try:
            os.link(original, self.full_path(path), follow_symlinks=False)
        except OSError:  # Not every network disk has hard links.
            shutil.copy2(os.fsdecode(original), os.fsdecode(self.full_path(path)), follow_symlinks=False)
        self.non_folders.add(path)


def _hash_content(file_fd: int, size: int) -> str:
    """Return the SHA-256 of a file's list of holes and of the data around them."""
    holes = sparse.find_holes(file_fd)
    digest = hashlib.sha256(b"%r\n" % holes)
    for offset, length in sparse.data_spans(size - sum(length for _, length in holes), holes):
        for start in range(offset, offset + length, TREE_CHUNK_BYTES):
            digest.update(os.pread(file_fd, min(TREE_CHUNK_BYTES, offset + length - start), start))
    return digest.hexdigest()
