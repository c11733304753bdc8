"""The meter's write-ahead log: a header, then one line for each record, which begins with a checksum."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

MAGIC = b"kimo-meter-log "
HEADER = MAGIC + b"1"


class WriteAheadLog:
    """A file of records. Each write has been synced to the disk when it returns."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[bytes]:
        """Return every record whose checksum is right. Raises SystemExit if the log's format is newer."""
        header, *lines = (self.path.read_bytes() if self.path.exists() else b"").split(b"\n")
        if header != HEADER and header.removeprefix(MAGIC).isdigit():
            raise SystemExit(f"{self.path} was written by a later Kimo. Upgrade this meter.")
        return [line[9:] for line in lines if _frame(line[9:]) == b"\n" + line]

    def append(self, record: bytes) -> None:
        _write_and_sync(self.path, "ab", _frame(record))

    def replace(self, records: Iterable[bytes]) -> None:
        """Replace all records atomically: a crash leaves either the whole old log or the whole new one."""
        new_path = self.path.with_name(f"{self.path.name}.new")
        _write_and_sync(new_path, "wb", HEADER + b"".join(map(_frame, records)))
        new_path.replace(self.path)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _frame(record: bytes) -> bytes:
    """Return the record as a line. The line break comes first, so a torn record cannot run into the next."""
    return b"\n%08x %s" % (zlib.crc32(record), record)


def _write_and_sync(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
