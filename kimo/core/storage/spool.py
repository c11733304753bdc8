"""The spool: local temporary space for large files on their way to object storage or a registry."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from django.conf import settings

from kimo.core.db.ids import random_label
from kimo.core.errors import Unavailable
from kimo.core.storage.disk import Disk

ABANDONED_AFTER_S = 12 * 3600


class SpoolFull(Unavailable):
    """A temporary file cannot be written to the spool."""


def path(owner_id: str, name: str) -> Path:
    return settings.SPOOL / owner_id / name


def make_folder(owner_id: str, name: str) -> Path:
    """Create and return an empty spool folder for the owner, deleting all that the owner had there."""
    remove(owner_id)
    settings.SPOOL.mkdir(mode=0o700, parents=True, exist_ok=True)
    path(owner_id, name).mkdir(parents=True)
    return path(owner_id, name)


def check_room() -> None:
    """Raise SpoolFull if the spool's disk is nearly full, since the database may be on it too."""
    if not (disk := _disk()).has_room_for_copies():
        raise SpoolFull(
            f"The disk of KIMO_SPOOL is nearly full: {disk.free_bytes() // 2**20} MiB are free. "
            "Free some space, or set KIMO_SPOOL to a folder on a larger disk."
        )


def room_bytes() -> int:
    """Return how much more can be written to the spool before `check_room` would raise."""
    return _disk().room_for_copies_bytes()


@contextmanager
def translate_os_errors() -> Iterator[None]:
    """Raise an OSError in the block as SpoolFull, with its cause and the free space if that can be read."""
    try:
        yield
    except OSError as error:
        message = f"Kimo cannot write a temporary file in KIMO_SPOOL: {error.strerror or error}."
        with suppress(OSError):
            message += f" {_disk().free_bytes() // 2**20} MiB are free there."
        raise SpoolFull(message) from None


def _disk() -> Disk:
    return Disk(settings.SPOOL, "KIMO_SPOOL", settings.DISK.reserve_mib)


def remove(owner_id: str) -> None:
    shutil.rmtree(settings.SPOOL / owner_id, ignore_errors=True)


@contextmanager
def temporary_folder(owner_id: str) -> Iterator[Path]:
    """Yield a new, empty spool folder for the owner, and delete it after the block."""
    folder = make_folder(owner_id, random_label(8))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # A later attempt may have a folder beside it.
            folder.parent.rmdir()


def remove_abandoned() -> None:
    """Delete old folders, which a killed process leaves if another machine finishes its work."""
    for folder in settings.SPOOL.glob("*-*"):
        with suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime > ABANDONED_AFTER_S:
                remove(folder.name)
