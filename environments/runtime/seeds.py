"""The files that a workspace begins as."""

import io
import tarfile
import time


def mode_of(text: str) -> int:
    return 0o755 if text.startswith("#!") else 0o644


def archive(files: dict[str, str]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", format=tarfile.GNU_FORMAT) as tar:
        for path, text in files.items():
            content = text.encode()
            entry = tarfile.TarInfo(path)
            entry.size, entry.mtime, entry.mode = len(content), int(time.time()), mode_of(text)
            tar.addfile(entry, io.BytesIO(content))
    return packed.getvalue()
