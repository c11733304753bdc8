"""Files as an archive for a build or a workspace. The same content gives the same archive and digest."""

import gzip
import os
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from kimo.cli.client import PIECE_BYTES, Api
from kimo.cli.errors import Failure
from kimo.cli.progress import Progress

MAX_BYTES = 512 * 2**20

Members = dict[str, Path]
"""The files, links and folders of an archive, by their names in it."""


def upload(api: Api, content: Members | Path) -> str:
    """Send the members as an archive, or an archive as it is, and return its digest."""
    with (
        Progress("Packing files") as progress,
        content.open("rb") if isinstance(content, Path) else tempfile.TemporaryFile() as archive,
    ):
        if not isinstance(content, Path):
            pack(content, archive)
        progress.message, progress.total_bytes = "Sending files", archive.seek(0, os.SEEK_END)

        def pieces() -> Iterator[bytes]:
            progress.done_bytes = archive.seek(0)
            while piece := archive.read(PIECE_BYTES):
                progress.done_bytes += len(piece)
                yield piece

        return api.upload("contexts", pieces, progress.total_bytes)["digest"]


def pack(members: Members, archive: IO[bytes]) -> None:
    """Write the members to a compressed tar archive, without their times and owners."""
    with (
        gzip.GzipFile("", "wb", compresslevel=3, fileobj=archive, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        for name, path in members.items():
            tar.inodes.clear()  # type: ignore[attr-defined]  # A hard link becomes a file of its own.
            tar.add(path, name, recursive=False, filter=_timeless)
            if archive.tell() > MAX_BYTES:
                limit = f"{MAX_BYTES // 2**20} MiB"
                raise Failure(f"With {name}, the files are more than {limit}, packed. See .dockerignore.")


def _timeless(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.mtime, entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, 0, "", ""
    return entry
