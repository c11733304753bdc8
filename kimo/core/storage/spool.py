"""Room on this machine's disk for large things that are on their way to object storage or a registry."""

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


class Full(Unavailable):
    def __init__(self, cause: str | None) -> None:
        super().__init__(f"Kimo has no room for it on the way, in KIMO_SPOOL: {cause}.")


def path(owner_id: str, name: str) -> Path:
    return settings.SPOOL / owner_id / name


def make(owner_id: str, name: str) -> Path:
    """An empty folder. Whatever an earlier attempt left for this owner goes."""
    remove(owner_id)
    settings.SPOOL.mkdir(mode=0o700, parents=True, exist_ok=True)
    path(owner_id, name).mkdir(parents=True)
    return path(owner_id, name)


def check_room() -> None:
    """Raise Full if the spool's disk is nearly full, since the database may be on it too."""
    if not (disk := Disk(settings.SPOOL, "KIMO_SPOOL", settings.DISK.reserve_mib)).has_room_for_copies():
        raise Full(f"its disk is nearly full, with {disk.free_bytes() // 2**20} MiB free")


@contextmanager
def naming_shortage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Full(error.strerror) from None


def remove(owner_id: str) -> None:
    shutil.rmtree(settings.SPOOL / owner_id, ignore_errors=True)


@contextmanager
def scratch(owner_id: str) -> Iterator[Path]:
    folder = make(owner_id, random_label(8))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # A later attempt may have a folder beside it.
            folder.parent.rmdir()


def remove_abandoned() -> None:
    """Left by a process that was killed, when another machine finished its work."""
    for folder in settings.SPOOL.glob("*-*"):
        with suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime > ABANDONED_AFTER_S:
                remove(folder.name)
