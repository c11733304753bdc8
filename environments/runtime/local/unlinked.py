"""Measures the files that have no name, but that a container's processes hold open or have mapped."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

DELETED = b" (deleted)"
IN_MEMORY = (b"/memfd:", b"/dev/zero", b"/SYSV")


class UnlinkedBytes(NamedTuple):
    """The size of unlinked files. Those in /dev/shm are left out, since that is measured as a whole."""

    on_disk: int
    in_memory: int


def measure(processes: Iterable[psutil.Process]) -> UnlinkedBytes:
    """Return the size of the processes' files that have no name, counting each file once."""
    on_disk, in_memory = dict[int, int](), dict[int, int]()
    for process in processes:
        for name, link in (*_open_files(process.pid), *_mapped_files(process.pid)):
            if name.startswith(IN_MEMORY) or not name.startswith(b"/dev/"):
                with suppress(OSError):  # The kernel shows a mapped file only to the machine's root.
                    status = link.stat()
                    sizes = in_memory if name.startswith(IN_MEMORY) else on_disk
                    sizes[status.st_ino] = status.st_blocks * 512 * stat.S_ISREG(status.st_mode)
    return UnlinkedBytes(sum(on_disk.values()), sum(in_memory.values()))


def _open_files(pid: int) -> Iterator[tuple[bytes, Path]]:
    """Yield the former path and the /proc link of each deleted file that the process has open."""
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if (name := os.readlink(bytes(link))).endswith(DELETED):  # noqa: PTH115
                    yield name, link


def _mapped_files(pid: int) -> Iterator[tuple[bytes, Path]]:
    """Yield the former path and the /proc link of each deleted file that the process has mapped."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/maps").read_bytes().split(b"\n"):
            if line.endswith(DELETED):
                addresses, *_, name = line.split(maxsplit=5)
                start, end = (int(each, 16) for each in addresses.split(b"-"))
                yield name, Path(f"/proc/{pid}/map_files/{start:x}-{end:x}")
