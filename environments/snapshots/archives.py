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
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote

from environments.catalog.fields import MAX_TEXT_BYTES, runnable
from environments.guest.answers import TreeEntry, TreePart
from environments.guest.program.wire import MAX_DEPTH, TREE_PIECE_BYTES
from environments.runtime.layouts import PlainHeader
from kimo.core.errors import Invalid, TooLarge
from kimo.core.storage import spool

MAX_ENTRIES = 200_000
MAX_PATH_BYTES = 3072
# Each entry has a header, perhaps a long name, and padding.
HEADER_BYTES = MAX_ENTRIES * 2048
OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
DAMAGE = (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError, RecursionError)

Names = tuple[bytes, ...]


class Member(NamedTuple):
    archive: tarfile.TarFile
    header: tarfile.TarInfo


def decompress(packed: Path, plain: Path, room_bytes: int, carry_on: Callable[[], None]) -> None:
    """Write the archive without its compression. Raises TooLarge once it cannot fit in `room_bytes`."""
    with packed.open("rb") as file:
        head = file.read(8)
    opener = next((each for mark, each in OPENERS.items() if head.startswith(mark)), open)
    with opener(packed, "rb") as source, plain.open("wb") as target:
        while piece := _read(source):
            carry_on()
            spool.check_room()
            if target.tell() > room_bytes + HEADER_BYTES:
                raise TooLarge(f"Its files are larger than its tier's disk, {room_bytes // 2**20} MiB.")
            target.write(piece)


class Tree:
    """The files, folders and links of tar archives. Of two entries with one path, the later counts."""

    def __init__(self, archives: Sequence[IO[bytes] | bytes]) -> None:
        """An archive is an open file with no compression, or the bytes of one that Kimo has packed."""
        self._members: dict[Names, Member | None] = {}
        """None stands for a folder that only the paths of other entries imply."""
        self._modified_ns = time.time_ns()
        try:
            for each in archives:
                file, mode = (io.BytesIO(each), "r:gz") if isinstance(each, bytes) else (each, "r:")
                self._index(tarfile.open(fileobj=file, mode=mode, tarinfo=PlainHeader))  # type: ignore[call-overload]  # noqa: SIM115
        except DAMAGE as error:
            raise Invalid(f"The archive cannot be read: {error}.") from None

    async def capture(self) -> AsyncGenerator[tuple[TreePart, bytes], None]:
        for frame in self.frames():
            yield frame

    def frames(self) -> Iterator[tuple[TreePart, bytes]]:
        """Yield the tree as a guest sends one. Every entry has the time at which this was made."""
        try:
            for names in sorted(self._members):
                yield from self._frames_of(names, self._members[names])
        except DAMAGE as error:
            raise Invalid(f"The archive cannot be read: {error}.") from None
        yield TreePart(is_last=True), b""

    def _index(self, archive: tarfile.TarFile) -> None:
        for count, header in enumerate(archive):
            if max(count, len(self._members)) > MAX_ENTRIES:
                raise TooLarge(f"An archive can have {MAX_ENTRIES:,} files, folders and links.")
            names, member = _names_of(header.name), Member(archive, header)
            if header.islnk():  # It becomes a copy of the file that it names.
                member = self._members.get(_names_of(header.linkname)) or member
            if names and (member.header.isfile() or member.header.isdir() or member.header.issym()):
                self._members[names] = member
                for depth in range(1, len(names)):
                    self._members.setdefault(names[:depth], None)
        for names in self._members:
            if (parent := self._members.get(names[:-1])) and not parent.header.isdir():
                raise Invalid(f"In the archive, {parent.header.name[:100]!a} is both a folder and not one.")

    def _frames_of(self, names: Names, member: Member | None) -> Iterator[tuple[TreePart, bytes]]:
        def announce(type: Any, mode: int, size: int = 0, target: str = "") -> TreePart:
            depth, name = len(names) - 1, quote(names[-1])
            return TreePart([TreeEntry(depth, name, type, mode, self._modified_ns, size, target, 0)])

        if member is None or member.header.isdir():
            yield announce("folder", 0o755), b""
        elif member.header.issym():
            yield announce("link", 0o777, target=quote(os.fsencode(member.header.linkname))), b""
        elif content := member.archive.extractfile(member.header):
            size, mode, first = member.header.size, member.header.mode, content.read(TREE_PIECE_BYTES)
            if size <= MAX_TEXT_BYTES:  # A script is treated as it is in a template's `files`.
                first = runnable(first.decode(errors="surrogateescape")).encode(errors="surrogateescape")
                size = len(first)
            yield announce("file", 0o755 if mode & 0o100 or first.startswith(b"#!") else 0o644, size), first
            while piece := content.read(TREE_PIECE_BYTES):
                yield TreePart(), piece


def _read(source: IO[bytes]) -> bytes:
    try:
        return source.read(TREE_PIECE_BYTES)
    except (*DAMAGE, OSError) as error:
        raise Invalid(f"The archive cannot be read: {error}.") from None


def _names_of(path: str) -> Names:
    raw = os.fsencode(path)
    names = tuple(name for name in raw.split(b"/") if name not in (b"", b"."))
    if b".." in names or raw.startswith(b"/"):
        raise Invalid(f"In the archive, {path[:100]!a} is outside the workspace.")
    if len(raw) > MAX_PATH_BYTES or len(names) > MAX_DEPTH or any(len(name) > 255 for name in names):
        raise Invalid(f"In the archive, {path[:100]!a} has too long a name or a path.")
    return names
