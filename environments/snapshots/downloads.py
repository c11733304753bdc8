"""A snapshot as a tar archive, made piece by piece while it is sent."""

import os
import tarfile
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from environments.guest.answers import TreeEntry
from environments.guest.program import sparse
from environments.runtime.spec import USER_ID
from environments.snapshots import blocks, trees
from environments.snapshots.models import Snapshot

PIECE_BYTES = 2**20
TYPES = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE, "twin": tarfile.LNKTYPE}


def as_tar(snapshot: Snapshot) -> Iterator[bytes]:
    """Return the archive in pieces. The database is used now, and later only to report a damaged block."""
    entries, content = blocks.read(snapshot)
    return _joined(_members(trees.entries_in(entries), Content(content)))


class Content:
    """Hands out the bytes of the files, which follow each other across the blocks."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def take(self, size: int) -> Iterator[bytes]:
        while size:
            self._rest = self._rest or memoryview(next(self._pieces))
            piece, self._rest = self._rest[:size], self._rest[size:]
            size -= len(piece)
            yield bytes(piece)


def _members(entries: Iterable[TreeEntry], content: Content) -> Iterator[bytes]:
    names, first_paths = list[str](), dict[int, str]()
    for entry in entries:
        names[entry.depth :] = [os.fsdecode(unquote_to_bytes(entry.name))]
        header = tarfile.TarInfo(path := "/".join(names))
        header.type, header.mode, header.mtime = TYPES[entry.type], entry.mode, entry.modified_ns // 10**9
        header.uid = header.gid = USER_ID
        header.linkname = os.fsdecode(unquote_to_bytes(entry.target))
        if entry.type == "twin":
            header.linkname = first_paths[entry.twin]
        elif entry.twin:
            first_paths[entry.twin] = path
        sparse_map = _mark_as_sparse(header, entry) if entry.holes else b""
        header.size = len(sparse_map) + entry.size
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8") + sparse_map
        yield from content.take(entry.size)
        yield _padding(entry.size)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _mark_as_sparse(header: tarfile.TarInfo, entry: TreeEntry) -> bytes:
    """Give the header the fields of GNU's sparse format 1.0, and return the map that its data begins with."""
    spans = list(sparse.data_spans(entry.size, entry.holes))
    fields = {"major": "1", "minor": "0", "name": header.name, "realsize": str(sum(spans[-1]))}
    header.pax_headers = {f"GNU.sparse.{name}": value for name, value in fields.items()}
    numbers = [len(spans), *(number for span in spans for number in span)]
    lines = b"".join(b"%d\n" % number for number in numbers)
    return lines + _padding(len(lines))


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _joined(pieces: Iterable[bytes]) -> Iterator[bytes]:
    joined = bytearray()
    for piece in pieces:
        joined += piece
        if len(joined) >= PIECE_BYTES:
            yield bytes(joined)
            joined.clear()
    yield bytes(joined)
