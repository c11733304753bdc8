"""Packing and uploading files for a build or a workspace. The same content always gives the same digest."""

import gzip
import os
import tarfile
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from kimo.cli.client import CHUNK_BYTES, Api
from kimo.cli.errors import CliError
from kimo.cli.progress import ProgressBar

MAX_MIB = 512

Members = dict[str, Path]
"""The local files, links and folders of an archive, by their names in it."""


def upload(api: Api, content: Members | Path) -> str:
    """Upload an existing archive, or a new one of the members, and return its digest."""
    source = content.open("rb") if isinstance(content, Path) else tempfile.TemporaryFile()  # noqa: SIM115
    with source as archive, ProgressBar("Packing files") as progress:
        if not isinstance(content, Path):
            pack(content, archive)
        progress.message, progress.total_bytes = "Sending files", archive.seek(0, os.SEEK_END)

        def read_chunks() -> Iterator[bytes]:
            """Yield the archive from its start, and update the progress bar."""
            progress.done_bytes = archive.seek(0)
            while chunk := archive.read(CHUNK_BYTES):
                progress.done_bytes += len(chunk)
                yield chunk

        return api.upload("contexts", read_chunks, progress.total_bytes)["digest"]


def pack(members: Members, archive: IO[bytes]) -> None:
    """Write the members as a reproducible .tar.gz. Raise CliError once that is larger than MAX_MIB."""
    with (
        gzip.GzipFile("", "wb", compresslevel=3, fileobj=archive, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for name, path in members.items():
            tar.add(path, name, recursive=False, filter=partial(_normalize_entry, path))
            if archive.tell() > MAX_MIB * 2**20:
                raise CliError(f"With {name}, the files are over {MAX_MIB} MiB, packed. See .dockerignore.")


def _normalize_entry(path: Path, entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Return the tar entry for `path` without its time and owner, and a hard link as a file of its own."""
    entry.mtime, entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, 0, "", ""
    if entry.islnk():
        entry.type, entry.linkname, entry.size = tarfile.REGTYPE, "", path.stat().st_size
    return entry
