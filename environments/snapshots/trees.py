"""A workspace as two streams, which is the format of a snapshot.

`entries` has a line of JSON for each entry, and `content` the bytes of the files, one after another. Kept
apart, a file that is only touched changes no block of content. An entry has a depth and a name, and no path,
so it can only be inside the folder before it. Kimo makes no file of it: only a pod does.
"""

from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

import msgspec

from environments.guest.answers import TreeEntry, TreePart
from environments.guest.program import sparse
from environments.guest.program.wire import TREE_HEAD_BYTES
from kimo.core.errors import Invalid, TooLarge

MAX_ENTRIES = 1_000_000
MAX_LISTING_BYTES = 256 * 2**20

_encoder, _decoder = msgspec.json.Encoder(), msgspec.json.Decoder(TreeEntry)


class Inspector:
    """Refuses, as it arrives, what is not a tree or is past a limit. A workload may have written it."""

    def __init__(self, room_bytes: int) -> None:
        self.room_bytes = room_bytes
        self.entries = self.size_bytes = self.received_bytes = self._listing_bytes = self._twins = 0
        self._last_names = [b""]
        """The last one so far in each folder that is open."""

    def admit(self, part: TreePart, data: bytes) -> bytes:
        """Returns the part's lines of `entries`."""
        for entry in part.entries:
            self._admit(entry)
        lines = _encoder.encode_lines(part.entries)
        self.received_bytes += len(data)
        self._listing_bytes += len(lines)
        if self.size_bytes > self.room_bytes:
            raise TooLarge(f"Its files are larger than the limit, which is {self.room_bytes // 2**20} MiB.")
        if self.entries > MAX_ENTRIES:
            raise TooLarge(f"It has more than {MAX_ENTRIES:,} files, folders and links.")
        if self._listing_bytes > MAX_LISTING_BYTES:
            raise TooLarge(f"The list of its files is longer than {MAX_LISTING_BYTES // 2**20} MiB.")
        if self.received_bytes > self.size_bytes or (part.is_last and self.received_bytes < self.size_bytes):
            raise Invalid("Its guest sent files whose sizes are not those that it announced.")
        return lines

    def _admit(self, entry: TreeEntry) -> None:
        name, target = unquote_to_bytes(entry.name), unquote_to_bytes(entry.target)
        del self._last_names[entry.depth + 1 :]
        is_in_order = entry.depth < len(self._last_names) and name > self._last_names[entry.depth]
        is_name = name not in (b".", b"..") and len(name) <= 255 and b"/" not in name and b"\0" not in name
        has_its_fields = (
            bool(target) == (entry.type == "link")
            and len(target) < 4096
            and b"\0" not in target
            and (entry.type == "file" or not (entry.size or entry.holes))
            and all(length >= 0 for _, length in sparse.data_spans(entry.size, entry.holes))
            and entry.modified_ns < 2**63
        )
        if not (is_in_order and is_name and has_its_fields and self._has_fit_number(entry)):
            raise Invalid(f"Its guest sent an entry that no folder can have: {entry.name[:100]}.")
        self._last_names[entry.depth] = name
        if entry.type == "folder":
            self._last_names.append(b"")
        self._twins = max(self._twins, entry.twin)
        self.entries += 1
        self.size_bytes += entry.size

    def _has_fit_number(self, entry: TreeEntry) -> bool:
        if entry.type == "twin":
            return 1 <= entry.twin <= self._twins
        return entry.twin == 0 or (entry.type == "file" and entry.twin == self._twins + 1)


def parts(entries: Iterable[bytes], content: Iterable[bytes]) -> Iterator[tuple[TreePart, bytes]]:
    """From the blocks of the two streams to frames. Content is never more than a block ahead."""
    blocks, owed = iter(content), 0
    for lines in _whole_lines(entries):
        batch = _decoder.decode_lines(lines)
        yield TreePart(batch), b""
        owed += sum(entry.size for entry in batch)
        while owed > 0 and (block := next(blocks, None)):
            owed -= len(block)
            yield TreePart(), block
    yield TreePart(is_last=True), b""


def entries_in(blocks: Iterable[bytes]) -> Iterator[TreeEntry]:
    """Yield the entries of a snapshot, given the blocks of its stream `entries`."""
    for lines in _whole_lines(blocks):
        yield from _decoder.decode_lines(lines)


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        for start in range(0, len(block), TREE_HEAD_BYTES):
            lines, _, rest = (rest + block[start : start + TREE_HEAD_BYTES]).rpartition(b"\n")
            yield lines
