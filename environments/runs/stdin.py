"""Streams a request's body into the standard input of a run. Kimo stores none of it."""

import asyncio
import hashlib
from collections.abc import AsyncIterable
from contextlib import suppress
from functools import partial

from environments.guest.channel import UnknownProcess
from environments.guest.program.wire import MAX_DATA_BYTES
from environments.runs import lifecycle
from environments.runs.connections import threads
from environments.runs.models import Run
from kimo.core.api.waiting import MAX_WAIT_S
from kimo.core.db.connections import in_thread
from kimo.core.errors import Invalid, InvalidTransition, KimoError, NotReady, TooLarge, Unavailable
from kimo.core.scheduling.notifications import notifier

RUN_ENDED = "The run has ended, and takes no more input."
INPUT_INTERRUPTED = "Its input broke off, and it is not known how much of it had arrived"


async def write(run: Run, body: AsyncIterable[bytes], *, close: bool, key: str, actor: str) -> int:
    """Write the body to the run's stdin as fast as its command reads, and return the number of bytes.

    With an idempotency `key`, the body is written only once it is whole, and at most once. Without one, a
    write that breaks off cancels the run, since its client cannot know where to resume.
    Raises InvalidTransition if the run ends, or its stdin is closed, before the write is done.
    """
    if key:
        body, key = await _buffer(body, f"{run.pk}/{key}")
    await _wait_for_start(run)
    # A write has no timeout, and a guest on a dead node never answers, so the run's end must interrupt it.
    copying = asyncio.create_task(_send_to_guest(run, body, close, key))
    ending = asyncio.create_task(_wait_for_end(run))
    try:
        await asyncio.wait([copying, ending], return_when=asyncio.FIRST_COMPLETED)
        if copying.done():
            with suppress(UnknownProcess):
                return copying.result()
        raise InvalidTransition(RUN_ENDED)
    except (Invalid, Unavailable, asyncio.CancelledError):
        if not key:
            with suppress(KimoError):
                await in_thread(
                    threads, partial(lifecycle.cancel, run, actor=actor, detail=INPUT_INTERRUPTED)
                )
        raise
    finally:
        copying.cancel()
        ending.cancel()


async def _buffer(body: AsyncIterable[bytes], key: str) -> tuple[AsyncIterable[bytes], str]:
    """Read the whole body, and return it as one chunk, with a digest of the key and the body."""
    data = bytearray()
    async for chunk in body:
        data += chunk
        if len(data) > MAX_DATA_BYTES:
            raise TooLarge(f"With an Idempotency-Key, the body can be {MAX_DATA_BYTES // 2**20} MiB at most.")

    async def replay() -> AsyncIterable[bytes]:
        yield bytes(data)

    return replay(), hashlib.sha256(f"{key}\n".encode() + data).hexdigest()


async def _send_to_guest(run: Run, body: AsyncIterable[bytes], close: bool, key: str) -> int:
    """Write the body to the run's stdin, `close` that if asked, and return the number of bytes.

    The guest ignores a write whose idempotency `key` it has seen.
    """
    if not (guest := await in_thread(threads, lambda: run.target_queryset().get().guest)):
        raise InvalidTransition(RUN_ENDED)
    guest, size = guest.with_timeout(run.timeout_ms / 1000 + MAX_WAIT_S), 0
    async for chunk in body:
        for start in range(0, len(chunk), MAX_DATA_BYTES):
            await guest.write(run.pk, chunk[start : start + MAX_DATA_BYTES], key, wait_s=0)
        size += len(chunk)
    # The guest answers a repeat at once. An empty write waits until the first attempt has been read.
    await guest.write(run.pk, b"", wait_s=0)
    if close:
        await guest.close_input(run.pk)
    return size


async def _wait_for_start(run: Run) -> None:
    """Wait until the guest has the run's process. Raises NotReady after MAX_WAIT_S."""
    async for _ in notifier.changes(run.output_subject, timeout_s=MAX_WAIT_S):
        await in_thread(threads, partial(run.refresh_from_db, fields=["state", "sealed_input"]))
        if not run.is_transitional:
            raise InvalidTransition(RUN_ENDED)
        if not run.sealed_input:
            return
    raise NotReady("The run has not started yet, and none of this input has been written.")


async def _wait_for_end(run: Run) -> None:
    """Wait until the run has ended, through any outage of the database."""
    async for _ in notifier.changes(run.pk):
        with suppress(Unavailable):
            if await in_thread(threads, Run.objects.filter(pk=run.pk, ended_at__isnull=False).exists):
                return
