"""Object storage, in a folder or S3. A stored object is durable, and each failure is a StorageError."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from django.conf import settings
from django.core.files import File
from django.core.files.storage import FileSystemStorage, default_storage

from kimo.core.errors import Unavailable
from kimo.core.storage.disk import Disk


class StorageError(Unavailable):
    """Object storage cannot be read or written."""


class ObjectMissing(StorageError):
    """The object does not exist."""


class DurableFileStorage(FileSystemStorage):
    """File storage that syncs each saved file, and its folder, to disk."""

    def _save(self, name: str, content: File) -> str:
        saved = super()._save(name, content)  # type: ignore[misc]
        for path in (file := Path(self.path(saved)), file.parent):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        return saved


def put(key: str, content: bytes | IO[bytes]) -> None:
    with _translate_errors("written"):
        default_storage.save(key, File(io.BytesIO(content) if isinstance(content, bytes) else content))


def check_room() -> None:
    """Raise StorageError if objects go to a folder on a nearly full disk, which the database may share."""
    if isinstance(default_storage, DurableFileStorage):
        disk = Disk(Path(default_storage.location), "KIMO_OBJECTS", settings.DISK.reserve_mib)
        if disk.path.exists() and not disk.has_room_for_copies():
            raise StorageError("Object storage cannot be written: its disk is nearly full.")


def get(key: str) -> bytes:
    with _translate_errors("read"), default_storage.open(key) as file:
        return file.read()


def read_chunks(key: str) -> Iterator[bytes]:
    """Yield the object's content in chunks of 1 MiB."""
    with _translate_errors("read"), default_storage.open(key) as file:
        yield from file.chunks(2**20)


def delete(key: str) -> None:
    with _translate_errors("changed"):
        default_storage.delete(key)


def list_names(folder: str) -> list[str]:
    """Return the names of the objects directly in the folder, or none if the folder does not exist."""
    with suppress(ObjectMissing), _translate_errors("read"):
        return default_storage.listdir(folder)[1]
    return []


def delete_folder(folder: str) -> None:
    """Delete the objects directly in the folder, and then the folder, if it exists."""
    with suppress(ObjectMissing), _translate_errors("changed"):
        for name in list_names(folder):
            default_storage.delete(f"{folder}/{name}")
        default_storage.delete(folder)


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    """Raise a backend's errors as ObjectMissing or StorageError. `action` is a word such as "read"."""
    try:
        yield
    except FileNotFoundError:
        raise ObjectMissing(f"Object storage cannot be {action}: an object is missing.") from None
    except OSError as error:
        raise StorageError(f"Object storage cannot be {action}: {error.strerror or error}.") from None
    except getattr(default_storage, "errors", ()) as error:
        raise StorageError(f"Object storage cannot be {action}: {_s3_cause(error)}.") from None


def _s3_cause(error: Exception) -> str:
    """Return the S3 error's code. Tenants read it, so addresses and the bucket's name are left out."""
    return (getattr(error, "response", None) or {}).get("Error", {}).get("Code") or type(error).__name__
