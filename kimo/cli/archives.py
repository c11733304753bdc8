"""Uploading the files of a build or a workspace."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kimo.cli.client import CHUNK_BYTES, Api
from kimo.cli.progress import ProgressBar
from kimo.core.app_files.packing import Members, pack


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
