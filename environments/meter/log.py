"""The write-ahead log: a header, then one record on each line, after its checksum."""

import os
import zlib
from collections.abc import Iterable
from pathlib import Path

MAGIC = b"kimo-meter-log "
HEADER = MAGIC + b"1"


class Log:
    """Each write is on the disk when it returns."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[bytes]:
        """Leaves out a record that was torn or damaged, and no other."""
        header, *lines = (self.path.read_bytes() if self.path.exists() else b"").split(b"\n")
        if header != HEADER and header.removeprefix(MAGIC).isdigit():
            raise SystemExit(f"{self.path} was written by a later Kimo. Upgrade this meter.")
        return [line[9:] for line in lines if _framed(line[9:]) == b"\n" + line]

    def append(self, record: bytes) -> None:
        _write(self.path, "ab", _framed(record))

    def replace(self, records: Iterable[bytes]) -> None:
        """All of the old log, or all of the new, is there after a crash."""
        draft = self.path.with_name(f"{self.path.name}.new")
        _write(draft, "wb", HEADER + b"".join(map(_framed, records)))
        draft.replace(self.path)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _framed(record: bytes) -> bytes:
    """The line break comes first, so that a torn record cannot run into the next."""
    return b"\n%08x %s" % (zlib.crc32(record), record)


def _write(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
