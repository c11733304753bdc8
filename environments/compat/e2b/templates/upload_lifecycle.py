"""Stores the archives of `copy` steps, which the SDK sends to a signed URL. Only pods extract them."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from django.core import signing
from django.db import transaction
from django.db.models import Count, QuerySet, Sum
from django.utils import timezone

from environments.catalog import contexts
from environments.compat.e2b.templates.models import CopiedFiles
from kimo.core.db.connections import in_thread
from kimo.core.db.ids import new_id
from kimo.core.errors import QuotaExceeded, TooLarge, Unauthenticated
from kimo.core.storage import objects, spool
from projects import quotas
from projects.keys import get_usable_keys
from projects.models import ApiKey, lock_organization

RETENTION = timedelta(hours=2)
URL_LIFETIME = timedelta(hours=1)
MAX_UPLOADS = 2000
MAX_TOTAL_BYTES = 10 * 2**30
TOO_LARGE = f"The files that a build copies can be {contexts.MAX_BYTES // 2**20} MiB in all, as uploaded."
SALT = "kimo.e2b.upload.v1"


def make_signature(key: ApiKey, files_hash: str) -> str:
    """Return the signature that lets its holder upload the files of that hash, in the key's name."""
    return signing.dumps([key.pk, files_hash], salt=SALT)


def read_signature(signature: str) -> tuple[ApiKey, str]:
    """Return a signature's key and hash. Raises Unauthenticated unless it and the key are still valid."""
    with suppress(signing.BadSignature):
        key_id, files_hash = signing.loads(signature, salt=SALT, max_age=URL_LIFETIME)
        if key := get_usable_keys().filter(pk=key_id).first():
            return key, files_hash
    raise Unauthenticated("This upload URL is not valid, or has expired. Build again.")


def find(organization_id: str, files_hash: str) -> CopiedFiles | None:
    """Return the newest upload with that hash, or None. Its retention period starts again."""
    stored = CopiedFiles.objects.filter(organization=organization_id, files_hash=files_hash, is_stored=True)
    newest = stored.order_by("pk").last()
    return newest if newest and stored.filter(pk=newest.pk).update(touched_at=timezone.now()) else None


def check_limits(organization_id: str, size_bytes: int) -> None:
    """Raise TooLarge or QuotaExceeded unless the organization has room for another upload of that size."""
    if size_bytes > contexts.MAX_BYTES:
        raise TooLarge(TOO_LARGE)
    uploads = CopiedFiles.objects.filter(organization=organization_id)
    used = uploads.aggregate(count=Count("*"), size=Sum("size_bytes", default=0))
    if used["count"] >= MAX_UPLOADS or used["size"] + size_bytes > MAX_TOTAL_BYTES:
        raise QuotaExceeded(
            f"An organization can have {MAX_UPLOADS} uploads for builds, of {MAX_TOTAL_BYTES // 2**30} GiB "
            "in all. Each expires a few hours after its last use."
        )
    quotas.check(organization_id, None, quotas.STORAGE, quotas.QuotaUse(storage_gib=size_bytes / quotas.GIB))


async def receive(organization_id: str, files_hash: str, content: AsyncIterable[bytes]) -> None:
    """Spool an uploaded archive to disk, and store it. Raises TooLarge, QuotaExceeded or Invalid."""
    with spool.translate_os_errors(), spool.temporary_folder(new_id("ctx")) as folder:
        with (archive := folder / "archive").open("wb") as file:
            async for chunk in content:
                if file.tell() + len(chunk) > contexts.MAX_BYTES:
                    raise TooLarge(TOO_LARGE)
                spool.check_room()
                await asyncio.to_thread(file.write, chunk)
        await in_thread(contexts.executor, _store, organization_id, files_hash, archive)


def delete_expired(ids: list[int]) -> None:
    """Delete from object storage the archives of those of these uploads that are still expired."""
    expired = CopiedFiles.objects.filter(pk__in=ids, touched_at__lt=timezone.now() - RETENTION)
    expired.update(is_stored=False)  # From here on, no build can find these.
    _delete_objects(expired.filter(is_stored=False))


def delete_archives(ids: list[int]) -> None:
    _delete_objects(CopiedFiles.objects.filter(pk__in=ids))


def _delete_objects(uploads: QuerySet[CopiedFiles]) -> None:
    for upload in uploads:
        objects.delete(upload.key)


def _store(organization_id: str, files_hash: str, archive: Path) -> None:
    """Put the archive into object storage. Its row comes first, so that a crash leaves nothing unknown."""
    contexts.check_is_tar(archive)
    objects.check_room()
    with transaction.atomic():
        lock_organization(organization_id).raise_if_being_deleted()
        check_limits(organization_id, size_bytes := archive.stat().st_size)
        upload = CopiedFiles.objects.create(
            organization_id=organization_id, files_hash=files_hash, size_bytes=size_bytes
        )
    with archive.open("rb") as file:
        objects.put(upload.key, file)
    CopiedFiles.objects.filter(pk=upload.pk).update(is_stored=True)
