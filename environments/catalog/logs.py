"""A template's build log. What is past the cap is left out, but never Kimo's own lines."""

from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from django.db import transaction

from environments.catalog.models import LogPiece, Template
from kimo.core.db.connections import in_thread
from kimo.core.scheduling.notifications import notifier

CAP_BYTES = 4 * 2**20
CUT = f"\n[The output is cut off here, at {CAP_BYTES // 2**20} MiB.]\n".encode()

readers = ThreadPoolExecutor(2, "build-logs")


def add_output(template: Template, data: bytes) -> None:
    if data and (room := CAP_BYTES - template.log_bytes) > 0:
        _add(template, data if len(data) < room else data[:room] + CUT)


def say(template: Template, line: str) -> None:
    _add(template, f"==> {line}\n".encode())


def text(template: Template) -> str:
    return b"".join(piece.data for piece in template.log_pieces.order_by("pk")).decode(errors="replace")


async def follow(template_id: str) -> AsyncIterator[bytes]:
    last = 0
    async for _ in notifier.changes(template_id):
        is_building, pieces = await in_thread(readers, _news, template_id, last)
        for piece in pieces:
            last = piece.pk
            yield bytes(piece.data)
        if not is_building:
            return


@transaction.atomic
def _add(template: Template, data: bytes) -> None:
    template.update_or_raise(log_bytes=template.log_bytes + len(data))
    LogPiece.objects.create(template=template, data=data)


def _news(template_id: str, after: int) -> tuple[bool, list[LogPiece]]:
    """The state first, so that nothing is written after the last look."""
    is_building = Template.objects.filter(pk=template_id, state=Template.State.BUILDING).exists()
    return is_building, list(LogPiece.objects.filter(template=template_id, pk__gt=after).order_by("pk"))
