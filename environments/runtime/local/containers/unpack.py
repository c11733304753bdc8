"""Unpacks one layer of an image in the form that overlayfs reads.

The archive is untrusted. So this runs as a process of its own, whose root is the layer's folder.
"""

import encodings.ascii  # noqa: F401  Nothing can be imported once the root has changed.
import os
import stat
import sys
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from environments.runtime import layouts
from environments.runtime.local.containers.ids import IdMap

WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"


def main(blob: str, folder: str, owner: str, first: str) -> None:
    """Unpack `blob` into the empty `folder`, with owners from the IdMap of `owner` and `first`."""
    ids = IdMap(int(owner), int(first) if first else None)
    with Path(blob).open("rb") as file:
        content: Any = layouts.open_decompressed(file)
        sys.meta_path.clear()
        os.chroot(folder)
        os.chdir("/")
        os.umask(0o022)
        _extract(content, ids)


def _extract(content: IO[bytes], ids: IdMap) -> None:
    """Extract a layer's tar stream into `/`, with no filter. The process must be inside its chroot."""
    with tarfile.open(fileobj=content, mode="r|", bufsize=2**16, tarinfo=layouts.GuardedTarInfo) as archive:
        archive.extraction_filter = lambda member, _: member  # The changed root is what confines it.
        archive.extractall("/", _members(archive, ids), numeric_owner=True)


def _members(archive: tarfile.TarFile, ids: IdMap) -> Iterator[tarfile.TarInfo]:
    """Yield the entries to extract, with their owners mapped, and skip devices. Raises if it is too large.

    This also creates missing parent folders, and converts whiteout entries to overlayfs's own form.
    """
    bytes_left = layouts.MAX_BYTES
    for member in archive:
        if (bytes_left := bytes_left - max(member.size, 4096)) < 0:
            raise layouts.InvalidImage(layouts.TOO_LARGE)
        path = Path(os.path.normpath(f"/{member.name.lstrip('/')}"))
        for parent in [each for each in reversed(path.parents) if not os.path.lexists(each)]:
            parent.mkdir()
            os.chown(parent, ids.to_host(0), ids.to_host(0))
        if path.name == OPAQUE:
            os.setxattr(path.parent, "user.overlay.opaque", b"y")
        elif path.name.startswith(WHITEOUT):
            with suppress(FileExistsError):
                os.mknod(path.with_name(path.name.removeprefix(WHITEOUT)), stat.S_IFCHR)
        elif not (member.ischr() or member.isblk()):
            if path.is_symlink() or (path.exists() and not path.is_dir()):
                path.unlink()
            member.uid, member.gid = ids.to_host(member.uid), ids.to_host(member.gid)
            yield member


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:
        sys.exit(str(error) or type(error).__name__)
