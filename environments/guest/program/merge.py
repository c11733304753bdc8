"""The three-way merge that updates an environment's files with a delivery: a new version of those files.

Each path is compared with what was last delivered there. If the environment has not changed the file, it is
replaced or removed. A file that the environment has made or changed is its own and stays, which is a conflict
if the delivery has an update for it. A deleted file comes back only if the delivery has an update for it.
A file stays the environment's own even if a delivery has a copy of it, as one from its snapshot would.
"""

import os
import time
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from .linked_tree import FOLDER, LinkedTree

# A database whose files came from two places would be corrupt, so they all stay or are all replaced.
SQLITE_SUFFIXES = (b"-wal", b"-shm", b"-journal")
# Files that mark their folder as the data of PostgreSQL, MySQL or MariaDB, MongoDB, or git.
DATABASE_MARKERS = (b"PG_VERSION", b"ibdata1", b"WiredTiger", b"HEAD")


class DeliveryRecord(NamedTuple):
    """The record of the files that an update delivered."""

    signatures: dict[bytes, str]
    conflicts: set[bytes]
    """The paths at which the environment's own file was kept instead."""
    own: set[bytes]
    """The paths at which the environment's own file was the same as the delivered one."""


class Merge:
    def __init__(self, target: LinkedTree, incoming: LinkedTree, last: DeliveryRecord) -> None:
        self._target, self._incoming, self._last = target, incoming, last
        self._desired = incoming.signatures()
        self._current = cache(target.signature)
        markers = filter(_is_database_marker, (*target.non_folders, *incoming.non_folders))
        self._database_folders = set(map(os.path.dirname, markers)) - {b""}
        self._conflicts: set[bytes] = set()
        self._own: set[bytes] = set()

    def run(self) -> DeliveryRecord:
        """Update the target tree with the incoming files, and return the record of this delivery."""
        paths = sorted({*self._last.signatures, *self._desired})
        changed_databases = self._find_changed_databases()
        updated = [path for path in paths if self._decide_update(path, changed_databases)]
        different = [path for path in updated if self._current(path) != self._desired.get(path)]
        old_mtimes = {path: self._get_mtime(path) for path in different}
        for path in reversed(updated):
            if self._desired.get(path) != FOLDER or self._current(path) != FOLDER:
                self._target.remove(path)
        for path in filter(self._desired.__contains__, updated):
            self._deliver(path, old_mtimes.get(path))
        return DeliveryRecord(self._desired, self._conflicts, self._own)

    def _decide_update(self, path: bytes, changed_databases: set[bytes]) -> bool:
        """Return whether to replace or remove the entry. If it is kept, record any conflict or own copy."""
        last, current, desired = self._last.signatures.get(path), self._current(path), self._desired.get(path)
        has_update = last != desired or path in self._last.conflicts
        is_own = self._is_own(path)
        if is_own or self._database_path(path) in changed_databases:
            if has_update and current != desired:
                self._conflicts.add(path)
            elif is_own and current == desired:
                self._own.add(path)
            return False
        return has_update or current is not None

    def _is_own(self, path: bytes) -> bool:
        """Return whether the environment has made or changed the entry. A folder in both trees is shared."""
        current = self._current(path)
        if current is None or current == self._desired.get(path) == FOLDER:
            return False
        return current != self._last.signatures.get(path) or path in self._last.own

    def _find_changed_databases(self) -> set[bytes]:
        """Return the paths of the databases in which the environment has made or changed a file."""
        target, changed = self._target, set[bytes]()
        paths = (*target.non_folders, *self._desired)
        sqlite_files = {self._database_path(path) for path in paths if path.endswith(SQLITE_SUFFIXES)}
        for path in target.non_folders:
            database = self._database_path(path)
            if database in changed or not (database in sqlite_files or database in self._database_folders):
                continue
            # SQLite leaves these behind even if it has only read.
            is_leftover = path.endswith(b"-shm") or (
                path.endswith(SQLITE_SUFFIXES) and not os.lstat(target.full_path(path)).st_size
            )
            if not is_leftover and self._is_own(path):
                changed.add(database)
        return changed

    def _database_path(self, path: bytes) -> bytes:
        """Return the folder or main SQLite file of the database that `path` is part of, or else `path`."""
        folder = next((each for each in _parents(path) if each in self._database_folders), None)
        suffix = next((each for each in SQLITE_SUFFIXES if path.endswith(each)), b"")
        return folder or path.removesuffix(suffix)

    def _deliver(self, path: bytes, old_mtime: int | None) -> None:
        """Put an incoming entry into the target, or record a conflict if a kept entry is in the way.

        `old_mtime` is that of the different file that it replaces, if any. The new file gets a later one.
        """
        target, is_folder = self._target, self._desired[path] == FOLDER
        folders = [*_parents(path), *([path] if is_folder else [])]
        if target.non_folders.intersection(folders) or (path in target.folders and not is_folder):
            self._conflicts.add(path)
            return
        for folder in folders:
            if folder not in target.folders:
                target.add_folder(folder, self._incoming.folders[folder])
        if not is_folder:
            target.move_from(self._incoming, path)
            # Caches, such as Python's and a browser's, detect new content by a later mtime.
            if old_mtime is not None and (self._get_mtime(path) or 0) <= old_mtime:
                later = max(time.time(), old_mtime + 1)
                os.utime(target.full_path(path), (later, later), follow_symlinks=False)

    def _get_mtime(self, path: bytes) -> int | None:
        """Return the target file's mtime in whole seconds, or None if it is missing or is a folder."""
        return (
            int(os.lstat(self._target.full_path(path)).st_mtime) if path in self._target.non_folders else None
        )


def _is_database_marker(path: bytes) -> bool:
    """Return whether the file marks its folder as a database's. HEAD counts only in a .git folder."""
    folder, name = os.path.split(path)
    return name in DATABASE_MARKERS and (name != b"HEAD" or folder.endswith(b".git"))


def _parents(path: bytes) -> Iterator[bytes]:
    """Yield the folders that hold the path, the outermost first."""
    end = 0
    while (end := path.find(b"/", end + 1)) > 0:
        yield path[:end]
