"""Packs the files that a workspace is seeded with."""

import io
import tarfile
import time


def mode_of(text: str) -> int:
    """Return the permissions for a file with this content: executable if it begins with a shebang."""
    return 0o755 if text.startswith("#!") else 0o644


def archive(files: dict[str, str]) -> bytes:
    """Return a gzipped tar archive of these texts, keyed by path."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", format=tarfile.GNU_FORMAT) as tar:
        for path, text in files.items():
            content = text.encode()
            entry = tarfile.TarInfo(path)
            entry.size, entry.mtime, entry.mode = len(content), int(time.time()), mode_of(text)
            tar.addfile(entry, io.BytesIO(content))
    return packed.getvalue()
