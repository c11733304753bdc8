"""Unpacking an uploaded archive of an app's folder, which may be hostile.

Every name and size is checked before anything is written. Links are made last, so nothing is written through
one, and only if they stay in the folder, so nothing outside it can be read through one.
"""

import errno
import gzip
import lzma
import re
import shutil
import stat
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from kimo.core.app_files.archive_entries import MAX_LINK_BYTES, ArchiveEntry, open_entries
from kimo.core.app_files.errors import InvalidFile
from kimo.core.app_files.notes import NoteWriter, format_names

MAX_UNPACKED_MIB = 1024
MAX_ENTRIES = 100_000
MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255
MAX_PATH_DEPTH = 64
BLOCK_BYTES = 4096
MACOS_FOLDER = "__MACOSX"
# A file manager leaves these beside the app's folder. They do not keep it from being the only thing there.
CLUTTER = (".DS_Store", "Thumbs.db", "desktop.ini")
DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
)
SHRINK_HINT = "Leave out what is installed or built, such as node_modules, .venv and .git."

Entries = dict[PurePosixPath, ArchiveEntry]


def unpack(archive: Path, folder: Path, note: NoteWriter, *, room_bytes: int, max_strip: int) -> str:
    """Write the archive's files into the new `folder`, and return the name of its top folder, or "".

    Up to `max_strip` levels of folders that contain everything else are left off the paths.
    Raise InvalidFile if the archive is damaged, unsafe or over a limit, and OSError (ENOSPC) if it and a
    packed copy could need more than `room_bytes`.
    """
    try:
        with open_entries(archive) as listed:
            entries, top = _strip_top_folders(_check_entries(listed), max_strip)
            folders = _list_folders(entries)
            sizes = (each.size + BLOCK_BYTES for each in entries.values())
            if 2 * sum(sizes) + len(folders) * BLOCK_BYTES > room_bytes:
                raise OSError(errno.ENOSPC, "The unpacked files would not fit")
            _write(_drop_unsafe(entries, note), folders, folder)
    except NotImplementedError:
        raise InvalidFile(
            "Kimo cannot read this zip's compression. Use Deflate, or make a .tar.gz."
        ) from None
    except DAMAGE:
        raise InvalidFile("The archive is damaged or incomplete. Make it again.") from None
    return top


def _check_entries(listed: Iterable[ArchiveEntry]) -> Entries:
    """Return the entries by path, without macOS's metadata. Raise InvalidFile at the first over a limit."""
    entries, total_bytes, is_from_macos = Entries(), 0, False
    for count, entry in enumerate(listed, 1):
        total_bytes += entry.size
        if total_bytes > MAX_UNPACKED_MIB * 2**20:
            raise InvalidFile(f"Unpacked, the files are over {MAX_UNPACKED_MIB} MiB. {SHRINK_HINT}")
        _check_count(count)
        path = _check_path(entry.name)
        if MACOS_FOLDER in path.parts or path.name.startswith("._"):
            is_from_macos = True
        elif path.parts:
            entries[path] = entry
    if is_from_macos:  # Its tools decompose accents, and on Linux the app would then not find its files.
        return {PurePosixPath(_compose(str(path))): entry for path, entry in entries.items()}
    return entries


def _compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _check_count(count: int) -> None:
    if count > MAX_ENTRIES:
        raise InvalidFile(f"The archive has more than {MAX_ENTRIES:,} files and folders. {SHRINK_HINT}")


def _check_path(name: str) -> PurePosixPath:
    """Return an entry's name as a relative path. Raise InvalidFile if it leads elsewhere or is too long."""
    path = PurePosixPath("." if name == "/" else name)  # Dropbox's zips have an entry for the root.
    if path.is_absolute() or ".." in path.parts or re.match(r"[A-Za-z]:/", name) or "\0" in name:
        raise InvalidFile(f"{name[:200]} is outside the app's folder. Make the archive from that folder.")
    lengths = [len(part.encode(errors="surrogateescape")) for part in path.parts]
    is_too_long = sum(lengths) + len(lengths) > MAX_PATH_BYTES or max(lengths, default=0) > MAX_NAME_BYTES
    if is_too_long or len(lengths) > MAX_PATH_DEPTH:
        limits = f"{MAX_PATH_BYTES} bytes and {MAX_PATH_DEPTH} levels, and a name {MAX_NAME_BYTES} bytes"
        raise InvalidFile(f"{name[:200]} is too long. A path can have {limits}.")
    return path


def _strip_top_folders(entries: Entries, max_strip: int) -> tuple[Entries, str]:
    """Return the entries relative to the folder that has them all, and its name, or "" if there is none."""
    paths = [path for path, each in entries.items() if each.file_type != stat.S_IFDIR]
    if not (parents := {path.parent for path in paths if path.name not in CLUTTER}):
        raise InvalidFile("The archive has no files.")
    top = PurePosixPath()
    for names in list(zip(*(parent.parts for parent in parents), strict=False))[:max_strip]:
        if len(set(names)) > 1:
            break
        top /= names[0]
    if top in entries and entries[top].file_type != stat.S_IFDIR:
        raise _both_file_and_folder(top)
    inside = (path for path in entries if path != top and path.is_relative_to(top))
    return {path.relative_to(top): entries[path] for path in inside}, top.name


def _list_folders(entries: Entries) -> list[PurePosixPath]:
    """Return the folders to make, parents first, including those that have no entry of their own."""
    folders = {PurePosixPath()}
    for path, entry in entries.items():
        folder = path if entry.file_type == stat.S_IFDIR else path.parent
        while folder not in folders:
            if folder in entries and entries[folder].file_type != stat.S_IFDIR:
                raise _both_file_and_folder(folder)
            folders.add(folder)
            folder = folder.parent
        _check_count(len(folders))
    return sorted(folders)


def _both_file_and_folder(path: PurePosixPath) -> InvalidFile:
    return InvalidFile(f"The archive has {str(path)[:200]} both as a folder and as a file or link.")


def _drop_unsafe(entries: Entries, note: NoteWriter) -> Entries:
    """Return the files, the folders, and the links that stay in the folder. Write a note about the rest."""
    kept, dropped = Entries(), dict[str, list[str]]()
    for path, entry in entries.items():
        if entry.file_type not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            dropped.setdefault("not a file", []).append(str(path))
        elif entry.file_type == stat.S_IFLNK and not _stays_inside(path, entry.link_target):
            dropped.setdefault("links that may lead outside", []).append(str(path))
        else:
            kept[path] = entry
    for reason, names in dropped.items():
        note(f"Left out ({reason}): {format_names(names, len(names))}")
    return kept


def _stays_inside(link: PurePosixPath, target: str) -> bool:
    """Return whether the target goes up through the link's own parents at most, and after that only down.

    If that holds for every link, no chain of them leads out. A `..` after another link could.
    """
    parts = PurePosixPath(target).parts
    ups = parts.count("..")
    is_valid = 0 < len(target.encode(errors="surrogateescape")) <= MAX_LINK_BYTES and "\0" not in target
    return is_valid and not target.startswith("/") and ups < len(link.parts) and ".." not in parts[ups:]


def _write(entries: Entries, folders: list[PurePosixPath], root: Path) -> None:
    """Make the folders, then the files in the archive's order, and then the links."""
    for folder in folders:
        (root / folder).mkdir()
        permissions = entries[folder].permissions if folder in entries else None
        (root / folder).chmod((permissions or 0o755) & 0o777 | 0o700)
    files = {root / path: entry for path, entry in entries.items() if entry.file_type == stat.S_IFREG}
    written: dict[
        tuple[int, int], Path
    ] = {}  # Going back for a hard link would decompress the archive again.
    for file, entry in sorted(files.items(), key=lambda item: item[1].offset):
        earlier = written.setdefault((entry.offset, entry.size), file)
        with entry.open() if earlier == file else earlier.open("rb") as content, file.open("xb") as copy:
            shutil.copyfileobj(content, copy)
        file.chmod((entry.permissions or _guess_permissions(file)) & 0o777 | 0o400)
    for path, entry in entries.items():
        if entry.file_type == stat.S_IFLNK:
            (root / path).symlink_to(entry.link_target)


def _guess_permissions(file: Path) -> int:
    """Return the permissions for a file that came with none: executable if it is a script."""
    with file.open("rb") as content:
        return 0o755 if content.read(2) == b"#!" else 0o644
