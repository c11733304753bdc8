"""A folder as the context of a build. The same content gives the same archive, and so no new version."""

import gzip
import os
import posixpath
import re
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from kimo.cli import loose
from kimo.cli.client import PIECE_BYTES, Api
from kimo.cli.errors import Failure
from kimo.cli.progress import Progress

MAX_BYTES = 512 * 2**20
IGNORE_FILES = (".containerignore", ".dockerignore")
WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

Rules = list[tuple[re.Pattern[str], bool]]


def upload(api: Api, path: Path) -> str:
    """A folder, or an archive as it is. Returns its digest."""
    with (
        Progress(f"Packing {path}") as progress,
        tempfile.TemporaryFile() if path.is_dir() else path.open("rb") as archive,
    ):
        if path.is_dir():
            pack(path, archive)
        progress.message, progress.total_bytes = f"Sending {path}", archive.seek(0, os.SEEK_END)

        def content() -> Iterator[bytes]:
            progress.done_bytes = archive.seek(0)
            while piece := archive.read(PIECE_BYTES):
                progress.done_bytes += len(piece)
                yield piece

        return api.upload("contexts", content, progress.total_bytes)["digest"]


def pack(folder: Path, archive: IO[bytes]) -> None:
    rules = _rules(folder)
    has_exceptions = any(keeps for _, keeps in rules)
    with (
        gzip.GzipFile("", "wb", compresslevel=3, fileobj=archive, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        unseen = [folder]
        while unseen:
            for path in sorted(unseen.pop().iterdir()):
                name = path.relative_to(folder).as_posix()
                is_kept = next((keeps for rule, keeps in reversed(rules) if rule.fullmatch(name)), True)
                if is_kept:
                    tar.add(path, name, recursive=False, filter=_timeless)
                if path.is_dir() and not path.is_symlink() and (is_kept or has_exceptions):
                    unseen.append(path)
                if archive.tell() > MAX_BYTES:
                    limit = f"{MAX_BYTES // 2**20} MiB"
                    raise Failure(f"{folder} is more than {limit}, packed. Leave some out in .dockerignore.")


def _timeless(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.mtime, entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, 0, "", ""
    return entry


def _rules(folder: Path) -> Rules:
    """Each pattern, and whether it keeps what it matches. With no file of them, only .git is left out."""
    file = next((folder / name for name in IGNORE_FILES if (folder / name).is_file()), None)
    rules, number = Rules(), 0
    try:
        for number, line in enumerate(loose.decoded(file.read_bytes()).split("\n") if file else [".git"], 1):  # noqa: B007
            if (line := line.strip()) and not line.startswith("#"):
                pattern = posixpath.normpath(line.removeprefix("!").strip()).strip("/")
                expression = re.sub(r"\*\*/?|\[[^\]]+\]|\\?.", _translated, pattern)
                rules.append((re.compile(f"{expression}(/.*)?", re.DOTALL), line.startswith("!")))
    except loose.Fault as fault:
        raise Failure(f"{file}, line {fault.line}: {fault.cause}") from None
    except re.error as error:
        raise Failure(f"{file}, line {number}: This is no pattern ({error.msg}).") from None
    return rules


def _translated(part: re.Match[str]) -> str:
    is_class = part[0].startswith("[") and len(part[0]) > 1
    return part[0] if is_class else WILDCARDS.get(part[0], re.escape(part[0][-1]))
