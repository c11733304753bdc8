"""Reads and writes files under an image's root, whose links may point anywhere.

These functions are safe only while no process of the workload can change that root.
"""

import errno
import os
from pathlib import Path

MAX_LINKS = 40
MAX_TEXT_BYTES = 2**20


def resolve(root: Path, path: str) -> Path:
    """Return where `path` leads for a process whose root folder is `root`. It need not exist."""
    current, remaining, links = root, path.split("/"), 0
    while remaining:
        name = remaining.pop(0)
        if name == "..":
            current = current if current == root else current.parent
        elif name not in ("", ".") and (current / name).is_symlink():
            if (links := links + 1) > MAX_LINKS:
                raise OSError(errno.ELOOP, f"The image's {path} is a loop of links")
            target = str((current / name).readlink())
            current = root if target.startswith("/") else current
            remaining = [*target.split("/"), *remaining]
        else:
            current /= name
    return current


def read_text(root: Path, path: str) -> str | None:
    """Return up to MAX_TEXT_BYTES of the regular file at `path` under `root`, or None if there is none."""
    if not (file := resolve(root, path)).is_file():
        return None
    with file.open(encoding="utf-8", errors="replace") as text:
        return text.read(MAX_TEXT_BYTES)


def write_text(root: Path, path: str, text: str, owner: int) -> None:
    """Write a new file at `path` under `root`, owned by `owner`, in place of any file or link there."""
    folder, _, name = path.rpartition("/")
    file = make_folder(root, folder, owner) / name
    file.unlink(missing_ok=True)
    file.write_text(text, encoding="utf-8")
    file.chmod(0o644)
    os.chown(file, owner, owner)


def make_folder(root: Path, path: str, owner: int) -> Path:
    """Create whatever is missing of the folder `path` under `root`, owned by `owner`, and return it."""
    folder = resolve(root, path)
    for each in [each for each in (*reversed(folder.parents), folder) if not each.exists()]:
        each.mkdir()
        each.chmod(0o755)
        os.chown(each, owner, owner)
    return folder
