"""A workspace as two streams, which is the format of a snapshot.

`entries` has a line of JSON for each entry, and `content` the bytes of the files, one after another. Kept
apart, a file that is only touched changes no block of content. An entry has a depth and a name, and no path,
so it can only be inside the folder before it. Kimo makes no file of it: only a pod does.
"""

from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

import msgspec

from environments.guest.program import sparse
from environments.guest.program.wire import HARD_LINK, TREE_HEADER_BYTES
from environments.guest.replies import TreeEntry, TreePart
from kimo.core.errors import Invalid, TooLarge

MAX_ENTRIES = 1_000_000
MAX_LISTING_BYTES = 256 * 2**20

_encoder, _decoder = msgspec.json.Encoder(), msgspec.json.Decoder(TreeEntry)


class TreeValidator:
    """Checks a tree as it arrives, for its form and its limits, because a workload may have forged it."""

    def __init__(self, room_bytes: int) -> None:
        self.room_bytes = room_bytes
        self.entries = self.size_bytes = self.received_bytes = self._listing_bytes = self._hard_links = 0
        self._last_names = [b""]
        """The last name seen at each depth, down to the folder that is being listed."""

    def check_frame(self, part: TreePart, data: bytes) -> bytes:
        """Check and count one frame, and return its lines for `entries`. Raises TooLarge or Invalid."""
        for entry in part.entries:
            self._check_entry(entry)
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

    def _check_entry(self, entry: TreeEntry) -> None:
        """Count the entry. Raises Invalid if it is out of order, or has an impossible name or fields."""
        name, target = unquote_to_bytes(entry.name), unquote_to_bytes(entry.target)
        del self._last_names[entry.depth + 1 :]
        is_in_order = entry.depth < len(self._last_names) and name > self._last_names[entry.depth]
        is_legal = name not in (b".", b"..") and len(name) <= 255 and b"/" not in name and b"\0" not in name
        has_valid_fields = (
            bool(target) == (entry.type == "link")
            and len(target) < 4096
            and b"\0" not in target
            and (entry.type == "file" or not (entry.size or entry.holes))
            and all(length >= 0 for _, length in sparse.data_spans(entry.size, entry.holes))
            and entry.modified_ns < 2**63
        )
        if not (is_in_order and is_legal and has_valid_fields and self._has_valid_link_number(entry)):
            raise Invalid(f"Its guest sent an entry that no folder can have: {entry.name[:100]}.")
        self._last_names[entry.depth] = name
        if entry.type == "folder":
            self._last_names.append(b"")
        self._hard_links = max(self._hard_links, entry.link_number)
        self.entries += 1
        self.size_bytes += entry.size

    def _has_valid_link_number(self, entry: TreeEntry) -> bool:
        """Return whether a hard link names an earlier file, and a linked file has the next number."""
        if entry.type == HARD_LINK:
            return 1 <= entry.link_number <= self._hard_links
        return entry.link_number == 0 or (entry.type == "file" and entry.link_number == self._hard_links + 1)


def to_frames(entries: Iterable[bytes], content: Iterable[bytes]) -> Iterator[tuple[TreePart, bytes]]:
    """Yield a tree's frames from its streams' blocks. Content is at most a block ahead of its entries."""
    blocks, missing_bytes = iter(content), 0
    for lines in _whole_lines(entries):
        batch = _decoder.decode_lines(lines)
        yield TreePart(batch), b""
        missing_bytes += sum(entry.size for entry in batch)
        while missing_bytes > 0 and (block := next(blocks, None)):
            missing_bytes -= len(block)
            yield TreePart(), block
    yield TreePart(is_last=True), b""


def decode_entries(blocks: Iterable[bytes]) -> Iterator[TreeEntry]:
    """Yield the entries of a snapshot, given the blocks of its stream `entries`."""
    for lines in _whole_lines(blocks):
        yield from _decoder.decode_lines(lines)


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of the blocks again, in pieces of about TREE_HEADER_BYTES that split no line."""
    partial_line = b""
    for block in blocks:
        for start in range(0, len(block), TREE_HEADER_BYTES):
            lines, _, partial_line = (partial_line + block[start : start + TREE_HEADER_BYTES]).rpartition(
                b"\n"
            )
            yield lines
