"""The rule for updating an environment's files.

Each path is compared with what was last delivered there. If the environment has not changed it, it is
replaced or removed. If the environment has made or changed it, it stays, and that is a conflict unless the
delivery has nothing new for it. A file that the environment has deleted comes back only if it is new again.
A file stays the environment's own even if a delivery has a copy of it, as one from its snapshot would.
"""

import os
import time
from collections.abc import Iterator
from functools import cache

from .linked_tree import FOLDER, LinkedTree

# A database whose files came from two places would be corrupt, so they all stay or are all replaced.
SQLITE_SUFFIXES = (b"-wal", b"-shm", b"-journal")
# Files that mark their folder as the data of PostgreSQL, MySQL or MariaDB, MongoDB, or git.
DATABASE_MARKS = (b"PG_VERSION", b"ibdata1", b"WiredTiger", b"HEAD")


class Merge:
    def __init__(
        self,
        target: LinkedTree,
        incoming: LinkedTree,
        wanted: dict[bytes, str],
        last: dict[bytes, str],
        last_conflicts: set[bytes],
        last_own: set[bytes],
    ) -> None:
        """`wanted` has the signatures of `incoming`, and `last` those of the delivery before it."""
        self._target, self._incoming = target, incoming
        self._wanted, self._last, self._last_conflicts = wanted, last, last_conflicts
        self._last_own = last_own
        self._found = cache(target.signature)
        marks = filter(_marks_database, (*target.others, *incoming.others))
        self._databases = set(map(os.path.dirname, marks)) - {b""}
        self._conflicts: set[bytes] = set()
        self.own: set[bytes] = set()
        """After `run`, the paths at which the environment's own file is the same as the delivery's."""

    def run(self) -> set[bytes]:
        """Change the target, and return the paths at which it has kept its own in place of the delivery's."""
        paths, changed_groups = sorted({*self._last, *self._wanted}), self._changed_groups()
        chosen = [path for path in paths if self._is_to_be_updated(path, changed_groups)]
        times = {
            path: self._modified_s(path) for path in chosen if self._found(path) != self._wanted.get(path)
        }
        for path in reversed(chosen):
            if self._wanted.get(path) != FOLDER or self._found(path) != FOLDER:
                self._target.remove(path)
        for path in filter(self._wanted.__contains__, chosen):
            self._deliver(path, times.get(path))
        return self._conflicts

    def _is_to_be_updated(self, path: bytes, changed_groups: set[bytes]) -> bool:
        last, found, wanted = self._last.get(path), self._found(path), self._wanted.get(path)
        is_new = last != wanted or path in self._last_conflicts
        is_own = self._is_own(path)
        if is_own or self._group_of(path) in changed_groups:
            if is_new and found != wanted:
                self._conflicts.add(path)
            elif is_own and found == wanted:
                self.own.add(path)
            return False
        return is_new or found is not None

    def _is_own(self, path: bytes) -> bool:
        """Return whether the environment has made or changed what is there. A folder can be shared."""
        found = self._found(path)
        if found is None or found == self._wanted.get(path) == FOLDER:
            return False
        return found != self._last.get(path) or path in self._last_own

    def _changed_groups(self) -> set[bytes]:
        """Return the databases in which the environment has made or changed a file."""
        target, changed = self._target, set[bytes]()
        sqlite = {
            self._group_of(path) for path in (*target.others, *self._wanted) if path.endswith(SQLITE_SUFFIXES)
        }
        for path in target.others:
            group = self._group_of(path)
            if group in changed or not (group in sqlite or group in self._databases):
                continue
            # SQLite leaves these behind even if it has only read.
            is_leftover = path.endswith(b"-shm") or (
                path.endswith(SQLITE_SUFFIXES) and not os.lstat(target.place(path)).st_size
            )
            if not is_leftover and self._is_own(path):
                changed.add(group)
        return changed

    def _group_of(self, path: bytes) -> bytes:
        """Return the path of the database that an entry is part of, or else its own."""
        folder = next((each for each in _parents(path) if each in self._databases), None)
        suffix = next((each for each in SQLITE_SUFFIXES if path.endswith(each)), b"")
        return folder or path.removesuffix(suffix)

    def _deliver(self, path: bytes, replaced_s: int | None) -> None:
        target, is_folder = self._target, self._wanted[path] == FOLDER
        folders = [*_parents(path), *([path] if is_folder else [])]
        if target.others.intersection(folders) or (path in target.folders and not is_folder):
            self._conflicts.add(path)
            return
        for folder in folders:
            if folder not in target.folders:
                target.add_folder(folder, self._incoming.folders[folder])
        if not is_folder:
            target.take(self._incoming, path)
            # Caches, such as Python's and a browser's, tell new content by a later time.
            if replaced_s is not None and (self._modified_s(path) or 0) <= replaced_s:
                later = max(time.time(), replaced_s + 1)
                os.utime(target.place(path), (later, later), follow_symlinks=False)

    def _modified_s(self, path: bytes) -> int | None:
        return int(os.lstat(self._target.place(path)).st_mtime) if path in self._target.others else None


def _marks_database(path: bytes) -> bool:
    folder, name = os.path.split(path)
    return name in DATABASE_MARKS and (name != b"HEAD" or folder.endswith(b".git"))


def _parents(path: bytes) -> Iterator[bytes]:
    """Yield the folders that hold the path, the outermost first."""
    end = 0
    while (end := path.find(b"/", end + 1)) > 0:
        yield path[:end]
