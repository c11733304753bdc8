"""Contexts: uploaded tar archives for builds and workspaces. They are only ever extracted inside pods."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.fields.json import KT
from django.utils import timezone

from environments.catalog.models import Context, Template
from kimo.core.errors import Invalid, QuotaExceeded, TooLarge
from kimo.core.scheduling.fairness import FairExecutor
from kimo.core.storage import objects

MAX_BYTES = 512 * 2**20
MAX_UNUSED = 20
RETENTION = timedelta(days=1)
TOO_LARGE = f"A context can be {MAX_BYTES // 2**20} MiB at most."
# The magic bytes of gzip, bzip2, xz and tar, each with its offset in the file.
MAGIC_OFFSETS = {b"\x1f\x8b": 0, b"BZh": 0, b"\xfd7zXZ": 0, b"ustar": 257}

executor = FairExecutor(2, "contexts")


def check_limits(organization_id: str, content_length: int) -> None:
    """Raise TooLarge or QuotaExceeded unless the organization may upload another context of this size."""
    if content_length > MAX_BYTES:
        raise TooLarge(TOO_LARGE)
    is_used = _is_referenced(Q(context=OuterRef("digest")) | Q(archive=OuterRef("digest")))
    unused = Context.objects.filter(~is_used, organization=organization_id)
    if unused.count() >= MAX_UNUSED:
        raise QuotaExceeded(
            f"An organization can have {MAX_UNUSED} contexts that no template uses. Each expires in a day."
        )


def check_is_tar(archive: Path) -> None:
    """Raise Invalid unless the file begins as a plain or compressed tar archive does."""
    with archive.open("rb") as file:
        head = file.read(512)
    if not any(head.startswith(magic, offset) for magic, offset in MAGIC_OFFSETS.items()):
        raise Invalid("The body must be a tar archive, plain or compressed with gzip, bzip2 or xz.")


def store(organization_id: str, digest: str, archive: Path) -> Context:
    """Return the context with this digest, storing the archive if it is new. Raises Invalid for a non-tar."""
    check_is_tar(archive)
    with archive.open("rb") as file:
        existing = find(organization_id, digest)
        existing.update(touched_at=timezone.now())
        if context := existing.first():
            return context
        context = Context.objects.create(
            organization_id=organization_id, digest=digest, size_bytes=archive.stat().st_size
        )
        objects.put(context.key, file)
    Context.objects.filter(pk=context.pk).update(is_stored=True)
    return context


def find(organization_id: str, digest: str) -> QuerySet[Context]:
    return Context.objects.filter(organization=organization_id, digest=digest, is_stored=True)


def read_chunks(organization_id: str, digest: str) -> Iterator[bytes]:
    """Return an iterator over the content of a context that a version names."""
    return objects.read_chunks(find(organization_id, digest).earliest("pk").key)


def mark_used(organization_id: str, digest: str, field: str) -> None:
    """Restart a context's retention period. Raises Invalid, for the API's `field`, if it does not exist."""
    if not find(organization_id, digest).update(touched_at=timezone.now()):
        raise Invalid.field(field, "There is no such context. Send the archive with PUT /contexts first.")


def unused_since(moment: datetime) -> Q:
    """Return a filter for the contexts that no version needs, and that were last used by `moment`."""
    # A deprecated version does not need its archive, since its starting snapshot has those files.
    is_archive = Q(archive=OuterRef("digest")) & ~Q(state=Template.State.DEPRECATED)
    return Q(~_is_referenced(Q(context=OuterRef("digest")) | is_archive), touched_at__lte=moment)


def delete_archives(ids: list[int]) -> None:
    """Delete from object storage the archives of those of these contexts that are still expired."""
    expired = Context.objects.filter(unused_since(timezone.now() - RETENTION), pk__in=ids)
    expired.update(is_stored=False)  # From here on, no template can refer to these.
    for context in expired.filter(is_stored=False):
        objects.delete(context.key)


def discard_unused(organization_id: str, digests: QuerySet[Any], *, keep: int) -> None:
    """Delete those of these contexts that no version needs, except the `keep` that were used last."""
    unused = Context.objects.filter(
        unused_since(timezone.now()), organization=organization_id, digest__in=digests
    )
    for context in unused.order_by("-touched_at")[keep:]:
        if unused.filter(pk=context.pk, touched_at=context.touched_at).update(is_stored=False):
            objects.delete(context.key)
            context.delete()


def _is_referenced(condition: Q) -> Exists:
    """Return a subquery for whether a non-failed version of the context's organization meets `condition`."""
    versions = Template.objects.exclude(state=Template.State.FAILED).alias(
        context=KT("stored_definition__context"), archive=KT("stored_definition__archive")
    )
    return Exists(versions.filter(condition, organization=OuterRef("organization")))
