"""Files, streamed between a client and a guest. None is ever held whole."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any
from urllib.parse import quote

from environments.guest.answers import Found
from environments.guest.client import Guest, Location
from environments.guest.program.wire import ANYWHERE
from environments.runs.connections import guest_connection
from environments.runs.models import ExecTarget
from environments.runtime.spec import WORKSPACE_VARIABLE
from kimo.core.api.parsing import check_text
from kimo.core.errors import Invalid, TooLarge

MAX_FILE_BYTES = 10 * 2**30
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 3072
MAX_TARGET_BYTES = 4095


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
    target: ExecTarget, at: Location, after: str, limit: int
) -> AsyncGenerator[Found | bytes, None]:
    """Yields what is there, and then a file's bytes."""
    async with _visit(target, at) as guest, aclosing(guest.get_file(at, after, limit)) as parts:
        async for part in parts:
            yield part


async def content_of(parts: AsyncGenerator[Any, None]) -> AsyncIterator[bytes]:
    """The rest of what `get` yields."""
    async with aclosing(parts):
        async for part in parts:
            yield part


async def put(
    target: ExecTarget,
    at: Location,
    content: AsyncIterable[bytes],
    *,
    size: int = 0,
    mode: int | None = None,
    labels: dict[str, str] | None = None,
) -> Found:
    """`size` is what the client has announced, if anything."""
    room = target.room_bytes if at.root != "VOLUME" else None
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
    async with _visit(target, at) as guest:
        return await guest.put_file(at, bounded(), mode, labels)


async def put_link(target: ExecTarget, at: Location, content: AsyncIterable[bytes]) -> Found:
    """Make a symbolic link that holds the content."""
    destination = b""
    async for chunk in content:
        if len(destination := destination + chunk) > MAX_TARGET_BYTES:
            raise TooLarge(f"A link can hold {MAX_TARGET_BYTES} bytes at most.")
    if not (destination and at.path) or b"\0" in destination:
        raise Invalid("A link needs a name, and as the body, a path with no NUL in it.")
    async with _visit(target, at) as guest:
        return await guest.put_link(at, quote(destination))


async def delete(target: ExecTarget, at: Location) -> Found:
    async with _visit(target, at) as guest:
        return await guest.delete_file(at)


def _visit(target: ExecTarget, at: Location) -> AbstractAsyncContextManager[Guest]:
    """Only the workspace can be reached without the workload's own pod."""
    return guest_connection(target, for_files=at.root == WORKSPACE_VARIABLE)
