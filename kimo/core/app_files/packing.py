"""Packing files for a build or a workspace. The same content always gives the same digest."""

import gzip
import tarfile
from functools import partial
from pathlib import Path
from typing import IO

from kimo.core.app_files.errors import InvalidFile

MAX_MIB = 512

Members = dict[str, Path]
"""The local files, links and folders of an archive, by their names in it."""


def pack(members: Members, archive: IO[bytes]) -> None:
    """Write the members as a reproducible .tar.gz. Raise InvalidFile once that is larger than MAX_MIB."""
    with (
        gzip.GzipFile("", "wb", compresslevel=3, fileobj=archive, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for name, path in members.items():
            tar.add(path, name, recursive=False, filter=partial(_normalize_entry, path))
            if archive.tell() > MAX_MIB * 2**20:
                raise InvalidFile(
                    f"With {name}, the files are over {MAX_MIB} MiB, packed. See .dockerignore."
                )


def _normalize_entry(path: Path, entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Return the tar entry for `path` without its time and owner, and a hard link as a file of its own."""
    entry.mtime, entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, 0, "", ""
    if entry.islnk():
        entry.type, entry.linkname, entry.size = tarfile.REGTYPE, "", path.stat().st_size
    return entry
