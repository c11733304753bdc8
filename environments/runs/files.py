"""Streams files between a client and a guest, without ever holding a whole file in memory."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any, Protocol
from urllib.parse import quote

from environments.guest.client import Guest, Location
from environments.guest.program.wire import ANYWHERE
from environments.guest.replies import FileReply
from environments.runs.connections import guest_connection, threads
from environments.runs.models import ExecTarget
from environments.runtime.spec import WORKSPACE_VARIABLE
from kimo.core.api.parsing import check_text
from kimo.core.db.connections import in_thread
from kimo.core.errors import Invalid, TooLarge

MAX_FILE_BYTES = 10 * 2**30
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 3072
MAX_LINK_BYTES = 4095


class FileStore(Protocol):
    """Files that belong to no workload, such as a volume's."""

    disk_limit_bytes: int

    def connect(self) -> AbstractAsyncContextManager[Guest]:
        """Return a context that waits for a guest which has the files, and keeps its pod up."""


FileTarget = ExecTarget | FileStore


def locate(root: str, path: bytes) -> Location:
    """Return the location of a path under "workspace" or "volume". Raises Invalid if it could lead out."""
    names = [name for name in path.split(b"/") if name not in (b"", b".")]
    if b".." in names or path.startswith(b"/"):
        raise Invalid.field("path", f"The path must be relative to the {root}, and cannot contain `..`.")
    _check_length(path)
    return Location(root.upper(), quote(b"/".join(names)))


def locate_anywhere(path: str) -> Location:
    """Return the location of any path that a command could reach. A relative one starts at $HOME."""
    check_text([path])
    _check_length(path.encode())
    return Location(ANYWHERE, quote(path))


def _check_length(path: bytes) -> None:
    if len(path) > MAX_PATH_BYTES or any(len(name) > MAX_NAME_BYTES for name in path.split(b"/")):
        raise Invalid.field("path", f"A name can be {MAX_NAME_BYTES} bytes, and a path {MAX_PATH_BYTES}.")


async def download(
    target: FileTarget, at: Location, after: str, limit: int, *, is_activity: bool = True, user: str = ""
) -> tuple[FileReply, AsyncGenerator[bytes, None]]:
    """Return the entry, and a generator of a file's bytes that holds the connection until it ends.

    `after` and `limit` choose a page of a folder's entries.
    """

    async def read_parts() -> AsyncGenerator[Any, None]:
        async with (
            _connect(target, at, is_activity, user) as guest,
            aclosing(guest.get_file(at, after, limit)) as parts,
        ):
            async for part in parts:
                yield part

    content = read_parts()
    return await anext(content), content


async def upload(
    target: FileTarget,
    at: Location,
    content: AsyncIterable[bytes],
    size: int = 0,
    mode: int | None = None,
    labels: dict[str, str] | None = None,
    user: str = "",
) -> FileReply:
    """Stream the content to a file, and return its entry. `size` is what the client has announced, or 0.

    Raises TooLarge if the file is larger than MAX_FILE_BYTES, or than the workspace's disk.
    """
    disk_bytes = await in_thread(threads, lambda: target.disk_limit_bytes) if at.root != "VOLUME" else None
    limit = min(disk_bytes or MAX_FILE_BYTES, MAX_FILE_BYTES)
    too_large = TooLarge(f"A file here can be {limit // 2**20} MiB at most.")

    async def limit_size() -> AsyncIterator[bytes]:
        remaining = limit
        async for chunk in content:
            remaining -= len(chunk)
            if remaining < 0:
                raise too_large
            yield chunk

    if size > limit:
        raise too_large
    async with _connect(target, at, user=user) as guest:
        return await guest.put_file(at, limit_size(), mode, labels)


async def put_link(target: FileTarget, at: Location, content: AsyncIterable[bytes]) -> FileReply:
    """Make a symlink whose target is the content, and return its entry."""
    destination = b""
    async for chunk in content:
        destination += chunk
        if len(destination) > MAX_LINK_BYTES:
            raise TooLarge(f"A link can hold {MAX_LINK_BYTES} bytes at most.")
    if not (destination and at.path) or b"\0" in destination:
        raise Invalid("A link needs a name, and as the body, a path with no NUL in it.")
    async with _connect(target, at) as guest:
        return await guest.put_link(at, quote(destination))


async def delete(target: FileTarget, at: Location, user: str = "") -> FileReply:
    async with _connect(target, at, user=user) as guest:
        return await guest.delete_file(at)


def _connect(
    target: FileTarget, at: Location, is_activity: bool = True, user: str = ""
) -> AbstractAsyncContextManager[Guest]:
    """Connect to the guest for a file call. A helper pod can stand in for it only for the workspace."""
    if not isinstance(target, ExecTarget):
        return target.connect()
    return guest_connection(
        target, is_activity=is_activity, for_files=at.root == WORKSPACE_VARIABLE, user=user
    )
