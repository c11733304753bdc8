"""A snapshot as a tar archive, made piece by piece while it is sent."""

import os
import tarfile
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from environments.guest.program import sparse
from environments.guest.program.wire import HARD_LINK
from environments.guest.replies import TreeEntry
from environments.runtime.spec import USER_ID
from environments.snapshots import blocks, trees
from environments.snapshots.models import Snapshot

PIECE_BYTES = 2**20
TYPES = {
    "file": tarfile.REGTYPE,
    "folder": tarfile.DIRTYPE,
    "link": tarfile.SYMTYPE,
    HARD_LINK: tarfile.LNKTYPE,
}


def as_tar(snapshot: Snapshot) -> Iterator[bytes]:
    """Return the snapshot as the pieces of a tar file. Iterating uses the database only to mark damage."""
    entries, content = blocks.read(snapshot)
    return _coalesce(_encode_members(trees.decode_entries(entries), ContentReader(content)))


class ContentReader:
    """Reads file after file from the content stream, across the boundaries of its blocks."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._unread = pieces, memoryview(b"")

    def read(self, size: int) -> Iterator[bytes]:
        """Yield the next `size` bytes, in as many pieces as the blocks that they span."""
        while size:
            self._unread = self._unread or memoryview(next(self._pieces))
            piece, self._unread = self._unread[:size], self._unread[size:]
            size -= len(piece)
            yield bytes(piece)


def _encode_members(entries: Iterable[TreeEntry], content: ContentReader) -> Iterator[bytes]:
    """Yield a PAX tar archive: each entry's header, data and padding, and then the end marker."""
    names, first_paths = list[str](), dict[int, str]()
    for entry in entries:
        names[entry.depth :] = [os.fsdecode(unquote_to_bytes(entry.name))]
        header = tarfile.TarInfo(path := "/".join(names))
        header.type, header.mode, header.mtime = TYPES[entry.type], entry.mode, entry.modified_ns // 10**9
        header.uid, header.gid = entry.owner or (USER_ID, USER_ID)
        if entry.owner and entry.type != "folder":  # As in a restore, since a workload may have forged it.
            header.mode &= 0o1777
        header.linkname = os.fsdecode(unquote_to_bytes(entry.target))
        if entry.type == HARD_LINK:
            header.linkname = first_paths[entry.link_number]
        elif entry.link_number:
            first_paths[entry.link_number] = path
        sparse_map = _mark_as_sparse(header, entry) if entry.holes else b""
        header.size = len(sparse_map) + entry.size
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8") + sparse_map
        yield from content.read(entry.size)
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
    """Return the zeros that fill `size` bytes up to a whole number of tar blocks."""
    return bytes(-size % tarfile.BLOCKSIZE)


def _coalesce(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the same bytes in pieces of at least PIECE_BYTES, except for the last."""
    joined = bytearray()
    for piece in pieces:
        joined += piece
        if len(joined) >= PIECE_BYTES:
            yield bytes(joined)
            joined.clear()
    yield bytes(joined)
