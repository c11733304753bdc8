"""A template's build log. Command output is cut off at a size limit, but Kimo's status lines never are."""

from collections.abc import AsyncIterator
from datetime import datetime

from django.db import transaction

from environments.catalog.models import LogPiece, Template
from kimo.core.db.connections import in_thread
from kimo.core.scheduling.fairness import FairExecutor
from kimo.core.scheduling.notifications import notifier

MAX_LOG_BYTES = 4 * 2**20
TRUNCATION_NOTICE = f"\n[The output is cut off here, at {MAX_LOG_BYTES // 2**20} MiB.]\n".encode()

executor = FairExecutor(2, "build-logs")


def add_output(template: Template, data: bytes) -> None:
    """Append a command's output to the build log, dropping whatever exceeds the log's size limit."""
    if data and (bytes_left := MAX_LOG_BYTES - template.log_bytes) > 0:
        _append(template, data if len(data) < bytes_left else data[:bytes_left] + TRUNCATION_NOTICE)


def add_status_line(template: Template, line: str) -> None:
    _append(template, f"==> {line}\n".encode())


def read_text(template: Template) -> str:
    return b"".join(piece.data for piece in template.log_pieces.order_by("pk")).decode(errors="replace")


def read_lines(template: Template) -> list[tuple[datetime, bytes]]:
    """Return each line of the build log with the time at which it ended. An unfinished line is left out."""
    lines, unfinished = [], b""
    for data, written_at in template.log_pieces.order_by("pk").values_list("data", "written_at"):
        *finished, unfinished = (unfinished + bytes(data)).split(b"\n")
        lines += [(written_at, line) for line in finished]
    return lines


async def follow(template_id: str) -> AsyncIterator[bytes]:
    """Yield the build log from its start, and then new output as it is written, until the build ends."""
    last_id = 0
    async for _ in notifier.changes(template_id):
        is_building, pieces = await in_thread(executor, _read_after, template_id, last_id)
        for piece in pieces:
            last_id = piece.pk
            yield bytes(piece.data)
        if not is_building:
            return


@transaction.atomic
def _append(template: Template, data: bytes) -> None:
    """Add bytes to the build log. Raises LeaseLost unless the caller still holds the template's lease."""
    template.update_or_raise(log_bytes=template.log_bytes + len(data))
    LogPiece.objects.create(template=template, data=data)


def _read_after(template_id: str, last_id: int) -> tuple[bool, list[LogPiece]]:
    """Return whether the template is still building, and its log pieces after `last_id`."""
    # The state is read first, so that no piece is missed when the build ends between the two queries.
    is_building = Template.objects.filter(pk=template_id, state=Template.State.BUILDING).exists()
    return is_building, list(LogPiece.objects.filter(template=template_id, pk__gt=last_id).order_by("pk"))
