"""Reads a tar archive as the tree that a snapshot holds. None of its files is ever created here."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import time
import zlib
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote

from environments.catalog.fields import MAX_TEXT_BYTES, normalize_script
from environments.guest.program.wire import MAX_DEPTH, TREE_CHUNK_BYTES
from environments.guest.replies import TreeEntry, TreePart
from environments.runtime.layouts import GuardedTarInfo
from kimo.core.errors import Invalid, TooLarge
from kimo.core.storage import spool

MAX_ENTRIES = 200_000
MAX_PATH_BYTES = 3072
# Each entry has a header, perhaps a long name, and padding.
MAX_HEADER_BYTES = MAX_ENTRIES * 2048
OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
READ_ERRORS = (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError, RecursionError)

PathParts = tuple[bytes, ...]


class ArchiveMember(NamedTuple):
    archive: tarfile.TarFile
    header: tarfile.TarInfo


def decompress(packed: Path, plain: Path, room_bytes: int, check_cancelled: Callable[[], None]) -> None:
    """Write `packed` uncompressed to `plain`. Raises TooLarge once its files cannot fit in `room_bytes`."""
    with packed.open("rb") as file:
        head = file.read(8)
    opener = next((each for magic, each in OPENERS.items() if head.startswith(magic)), open)
    with opener(packed, "rb") as source, plain.open("wb") as target:
        while piece := _read_piece(source):
            check_cancelled()
            spool.check_room()
            if target.tell() > room_bytes + MAX_HEADER_BYTES:
                raise TooLarge(f"Its files are larger than its tier's disk, {room_bytes // 2**20} MiB.")
            target.write(piece)


class ArchiveTree:
    """The files, folders and links of tar archives. Of two entries with one path, the later one wins."""

    def __init__(self, archives: Sequence[IO[bytes] | bytes]) -> None:
        """Index the archives, each an uncompressed open file or gzipped bytes. Raises Invalid or TooLarge."""
        self._members: dict[PathParts, ArchiveMember | None] = {}
        """None stands for a folder that only the paths of other entries imply."""
        self._modified_ns = time.time_ns()
        with _as_invalid(*READ_ERRORS):
            for each in archives:
                file, mode = (io.BytesIO(each), "r:gz") if isinstance(each, bytes) else (each, "r:")
                # The header class overrides private hooks of tarfile, which has no public limit on headers.
                self._index(tarfile.open(fileobj=file, mode=mode, tarinfo=GuardedTarInfo))  # type: ignore[call-overload]  # noqa: SIM115

    async def capture(self) -> AsyncGenerator[tuple[TreePart, bytes], None]:
        for frame in self.frames():
            yield frame

    def frames(self) -> Iterator[tuple[TreePart, bytes]]:
        """Yield the tree in the frames that a guest would send. Every entry is dated when this was built."""
        with _as_invalid(*READ_ERRORS):
            for names in sorted(self._members):
                yield from self._frames_of(names, self._members[names])
        yield TreePart(is_last=True), b""

    def _index(self, archive: tarfile.TarFile) -> None:
        """Add the archive's files, folders and links to the tree. Raises if they are too many or conflict."""
        for count, header in enumerate(archive):
            if max(count, len(self._members)) > MAX_ENTRIES:
                raise TooLarge(f"An archive can have {MAX_ENTRIES:,} files, folders and links.")
            names, member = _split_path(header.name), ArchiveMember(archive, header)
            if header.islnk():  # It becomes a copy of the file that it names.
                member = self._members.get(_split_path(header.linkname)) or member
            if names and (member.header.isfile() or member.header.isdir() or member.header.issym()):
                self._members[names] = member
                for depth in range(1, len(names)):
                    self._members.setdefault(names[:depth], None)
        for names in self._members:
            if (parent := self._members.get(names[:-1])) and not parent.header.isdir():
                raise Invalid(f"In the archive, {parent.header.name[:100]!a} is both a folder and not one.")

    def _frames_of(self, names: PathParts, member: ArchiveMember | None) -> Iterator[tuple[TreePart, bytes]]:
        """Yield the frame that announces one entry, with a normalized mode, and then the rest of its data."""

        def make_part(type: Any, mode: int, size: int = 0, target: str = "") -> TreePart:
            depth, name = len(names) - 1, quote(names[-1])
            return TreePart([TreeEntry(depth, name, type, mode, self._modified_ns, size, target, 0)])

        if member is None or member.header.isdir():
            yield make_part("folder", 0o755), b""
        elif member.header.issym():
            yield make_part("link", 0o777, target=quote(os.fsencode(member.header.linkname))), b""
        elif content := member.archive.extractfile(member.header):
            size, mode, first = member.header.size, member.header.mode, content.read(TREE_CHUNK_BYTES)
            if size <= MAX_TEXT_BYTES:  # A script is treated as it is in a template's `files`.
                first = normalize_script(first.decode(errors="surrogateescape")).encode(
                    errors="surrogateescape"
                )
                size = len(first)
            yield make_part("file", 0o755 if mode & 0o100 or first.startswith(b"#!") else 0o644, size), first
            while piece := content.read(TREE_CHUNK_BYTES):
                yield TreePart(), piece


@contextmanager
def _as_invalid(*errors: type[Exception]) -> Iterator[None]:
    """Raise Invalid, which blames the archive, in place of any of these errors."""
    try:
        yield
    except errors as error:
        raise Invalid(f"The archive cannot be read: {error}.") from None


def _read_piece(source: IO[bytes]) -> bytes:
    with _as_invalid(*READ_ERRORS, OSError):
        return source.read(TREE_CHUNK_BYTES)


def _split_path(path: str) -> PathParts:
    """Return the components of a member's path. Raises Invalid if it escapes the workspace or is too long."""
    raw = os.fsencode(path)
    names = tuple(name for name in raw.split(b"/") if name not in (b"", b"."))
    if b".." in names or raw.startswith(b"/"):
        raise Invalid(f"In the archive, {path[:100]!a} is outside the workspace.")
    if len(raw) > MAX_PATH_BYTES or len(names) > MAX_DEPTH or any(len(name) > 255 for name in names):
        raise Invalid(f"In the archive, {path[:100]!a} has too long a name or a path.")
    return names
