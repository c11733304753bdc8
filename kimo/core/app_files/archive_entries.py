"""Listing the entries of a zip or tar archive in one form, whichever system and tool made it."""

import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from kimo.core.app_files.errors import InvalidFile

MAX_LINK_BYTES = 1024
MAX_TAR_PADDING = 2**24
ZIP_MADE_ON_UNIX = (3, 19)
ZIP_IS_ENCRYPTED, ZIP_NAME_IS_UTF8 = 0x1, 0x800
TAR_FILE_TYPES = {tarfile.DIRTYPE: stat.S_IFDIR, tarfile.SYMTYPE: stat.S_IFLNK}


class ArchiveEntry(NamedTuple):
    name: str
    """The path as the archive has it, which may be hostile."""
    file_type: int
    """One of the S_IF constants of `stat`."""
    permissions: int | None
    """None if the archive was made on a system that has none, such as Windows."""
    size: int
    link_target: str
    offset: int
    """Where its content is in the archive. Hard links to one file have the same offset."""
    open: Callable[[], IO[bytes]]


@contextmanager
def open_entries(archive: Path) -> Iterator[Iterator[ArchiveEntry]]:
    """Yield an iterator over the archive's entries, which can be opened until the block ends.

    The format is told by the content. Raise InvalidFile if it is neither zip nor tar.
    """
    with archive.open("rb") as file:
        is_zip = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    if is_zip:
        with zipfile.ZipFile(archive) as zip_file:
            yield (_convert_zip_entry(zip_file, info) for info in zip_file.infolist())
    elif tarfile.is_tarfile(archive):
        with tarfile.open(archive, encoding="utf-8") as tar:
            yield _list_tar(tar)
    else:
        raise InvalidFile("This is not a .zip, .tar or .tar.gz. Compress the app's folder, and choose that.")


def _convert_zip_entry(zip_file: zipfile.ZipFile, info: zipfile.ZipInfo) -> ArchiveEntry:
    """Return the entry for a member of a zip. Raise InvalidFile if it is encrypted."""
    if info.flag_bits & ZIP_IS_ENCRYPTED:
        raise InvalidFile("The archive has a password. Make one without.")
    name, mode = info.filename, info.external_attr >> 16
    if not info.flag_bits & ZIP_NAME_IS_UTF8:
        with suppress(UnicodeError):  # macOS writes UTF-8 and does not say so. zipfile then assumes CP437.
            name = name.encode("cp437").decode()
    if info.create_system not in ZIP_MADE_ON_UNIX:
        name, mode = name.replace("\\", "/"), 0  # PowerShell separates folders with backslashes.
    file_type = stat.S_IFDIR if name.endswith("/") else stat.S_IFMT(mode) or stat.S_IFREG
    target = ""
    if file_type == stat.S_IFLNK:
        with zip_file.open(info) as link:
            target = link.read(MAX_LINK_BYTES + 1).decode(errors="surrogateescape")
    opener = partial(zip_file.open, info)
    return ArchiveEntry(name, file_type, mode or None, info.file_size, target, info.header_offset, opener)


def _list_tar(tar: Any) -> Iterator[ArchiveEntry]:
    """Yield a tar's entries, with each hard link as the file that it names. Raise if the tar is cut off."""
    files: dict[str, ArchiveEntry] = {}
    for member in tar:
        if member.size < 0:
            raise tarfile.ReadError("negative size")
        if member.islnk():
            if member.linkname not in files:
                raise InvalidFile(f"{member.name[:200]} is a hard link to a file that the archive lacks.")
            yield files[member.linkname]._replace(name=member.name)
            continue
        file_type = stat.S_IFREG if member.isreg() else TAR_FILE_TYPES.get(member.type, stat.S_IFIFO)
        opener = partial(tar.extractfile, member)
        files[member.name] = ArchiveEntry(
            member.name, file_type, member.mode, member.size, member.linkname, member.offset, opener
        )
        yield files[member.name]
    # tarfile takes a missing or damaged header for the end. Reading on also has gzip verify its checksum.
    tar.fileobj.seek(tar.offset)
    if not tar.fileobj.read(MAX_TAR_PADDING).startswith(bytes(tarfile.BLOCKSIZE)):
        raise tarfile.ReadError("unexpected end of data")
