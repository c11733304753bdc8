"""Files, streamed between a client and a guest. None is ever held whole."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

from environments.guest.answers import Found
from environments.guest.client import Location
from environments.guest.program.wire import ANYWHERE
from environments.runs.models import Workplace
from environments.runs.visits import visit
from kimo.core.api.parsing import check_text
from kimo.core.errors import Invalid, TooLarge

MAX_FILE_BYTES = 10 * 2**30
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 3072


def locate(root: str, path: bytes) -> Location:
    names = [name for name in path.split(b"/") if name not in (b"", b".")]
    if b".." in names or path.startswith(b"/"):
        raise Invalid.field("path", f"It must be relative to the {root}, and cannot hold `..`.")
    _check_length(path)
    return Location(root.upper(), quote(b"/".join(names)))


def anywhere(path: str) -> Location:
    """Wherever a command could reach. A relative path begins at the workspace."""
    check_text([path])
    _check_length(path.encode())
    return Location(ANYWHERE, quote(path))


def _check_length(path: bytes) -> None:
    if len(path) > MAX_PATH_BYTES or any(len(name) > MAX_NAME_BYTES for name in path.split(b"/")):
        raise Invalid.field("path", f"A name can be {MAX_NAME_BYTES} bytes, and a path {MAX_PATH_BYTES}.")


async def get(
    workplace: Workplace, at: Location, after: str, limit: int
) -> AsyncGenerator[Found | bytes, None]:
    """Yields what is there, and then a file's bytes."""
    async with visit(workplace) as guest, aclosing(guest.get_file(at, after, limit)) as parts:
        async for part in parts:
            yield part


async def content_of(parts: AsyncGenerator[Any, None]) -> AsyncIterator[bytes]:
    """The rest of what `get` yields."""
    async with aclosing(parts):
        async for part in parts:
            yield part


async def put(
    workplace: Workplace,
    at: Location,
    content: AsyncIterable[bytes],
    *,
    size: int = 0,
    mode: int | None = None,
    labels: dict[str, str] | None = None,
) -> Found:
    """`size` is what the client has announced, if anything."""
    room = workplace.room_bytes if at.root != "VOLUME" else None
    limit = min(room or MAX_FILE_BYTES, MAX_FILE_BYTES)
    too_large = TooLarge(f"A file here can be {limit // 2**20} MiB at most.")

    async def bounded() -> AsyncIterator[bytes]:
        left = limit
        async for chunk in content:
            if (left := left - len(chunk)) < 0:
                raise too_large
            yield chunk

    if size > limit:
        raise too_large
    async with visit(workplace) as guest:
        return await guest.put_file(at, bounded(), mode, labels)


async def delete(workplace: Workplace, at: Location) -> Found:
    async with visit(workplace) as guest:
        return await guest.delete_file(at)
