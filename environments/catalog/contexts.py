"""Archives for builds and workspaces. Only pods make files of them."""

import asyncio
import hashlib
from collections.abc import AsyncIterable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.fields.json import KT
from django.utils import timezone

from environments.catalog.models import Context, Template
from kimo.core.db.connections import in_thread
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, QuotaExceeded, TooLarge
from kimo.core.storage import objects, spool

MAX_BYTES = 512 * 2**20
MAX_UNUSED = 20
KEPT_UNUSED = timedelta(days=1)
TOO_LARGE = f"A context can be {MAX_BYTES // 2**20} MiB at most."
# Where gzip, bzip2, xz and tar have their marks.
MARKS = {b"\x1f\x8b": 0, b"BZh": 0, b"\xfd7zXZ": 0, b"ustar": 257}

threads = ThreadPoolExecutor(2, "contexts")


def check_room(organization_id: str, announced_bytes: int) -> None:
    if announced_bytes > MAX_BYTES:
        raise TooLarge(TOO_LARGE)
    is_used = _is_named(Q(context=OuterRef("digest")) | Q(archive=OuterRef("digest")))
    unused = Context.objects.filter(~is_used, organization=organization_id)
    if unused.count() >= MAX_UNUSED:
        raise QuotaExceeded(
            f"An organization can have {MAX_UNUSED} contexts that no template uses. Each goes after a day."
        )


async def add(organization_id: str, content: AsyncIterable[bytes]) -> Context:
    digest = hashlib.sha256()
    with spool.naming_shortage(), spool.scratch(new_id("ctx")) as folder:
        with (archive := folder / "archive").open("wb") as file:
            async for piece in content:
                if file.tell() + len(piece) > MAX_BYTES:
                    raise TooLarge(TOO_LARGE)
                spool.check_room()
                digest.update(piece)
                await asyncio.to_thread(file.write, piece)
        return await in_thread(threads, _store, organization_id, f"sha256:{digest.hexdigest()}", archive)


def find(organization_id: str, digest: str) -> QuerySet[Context]:
    return Context.objects.filter(organization=organization_id, digest=digest, is_stored=True)


def keep(organization_id: str, digest: str, field: str) -> None:
    if not find(organization_id, digest).update(touched_at=timezone.now()):
        raise Invalid.field(field, "There is no such context. Send the archive with PUT /contexts first.")


def unneeded_since(moment: datetime) -> Q:
    """Return which contexts can be removed. A deprecated version has its archive's files in a snapshot."""
    is_archive = Q(archive=OuterRef("digest")) & ~Q(state=Template.State.DEPRECATED)
    return Q(~_is_named(Q(context=OuterRef("digest")) | is_archive), touched_at__lte=moment)


def remove_archives(ids: list[int]) -> None:
    old = Context.objects.filter(unneeded_since(timezone.now() - KEPT_UNUSED), pk__in=ids)
    old.update(is_stored=False)  # From here on, no template can name one.
    for context in old.filter(is_stored=False):
        objects.delete(context.key)


def _is_named(how: Q) -> Exists:
    """Return whether a version that has not failed names the context in that way."""
    versions = Template.objects.exclude(state=Template.State.FAILED).alias(
        context=KT("stored_definition__context"), archive=KT("stored_definition__archive")
    )
    return Exists(versions.filter(how, organization=OuterRef("organization")))


def _store(organization_id: str, digest: str, archive: Path) -> Context:
    with archive.open("rb") as file:
        head = file.read(512)
        if not any(head.startswith(mark, offset) for mark, offset in MARKS.items()):
            raise Invalid("The body must be a tar archive, plain or compressed with gzip, bzip2 or xz.")
        known = find(organization_id, digest)
        known.update(touched_at=timezone.now())
        if context := known.first():
            return context
        context = Context.objects.create(
            organization_id=organization_id, digest=digest, size_bytes=archive.stat().st_size
        )
        file.seek(0)
        objects.put(context.key, file)
    Context.objects.filter(pk=context.pk).update(is_stored=True)
    return context
