"""The procedures of E2B's filesystem service: inspecting, moving, removing and watching files."""

import asyncio
import stat
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import unquote

from msgspec import Meta

from environments.compat.e2b.connect import EnvdCall, Message, Procedure, Reply, Stream
from environments.guest.client import Guest
from environments.guest.replies import FileChange, FileDetails
from environments.runs import files
from environments.runs.connections import guest_connection
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, KimoError, NotFound

WATCH_WAIT_S = 10
FILE_TYPES = {"folder": "FILE_TYPE_DIRECTORY", "file": "FILE_TYPE_FILE", "other": "FILE_TYPE_FILE"}
TYPE_BITS = {"folder": stat.S_IFDIR, "link": stat.S_IFLNK}


class PathRequest(Message):
    path: str = ""


class ListDirRequest(PathRequest):
    depth: Annotated[int, Meta(ge=0)] = 1


class MoveRequest(Message):
    source: str
    destination: str


class WatchDirRequest(PathRequest):
    recursive: bool = False
    include_entry: bool = False


class WatcherRequest(Message):
    watcher_id: str


async def stat_path(call: EnvdCall) -> Reply:
    """Describe a path. As with stat(2), a link has its target's type. Only a listing marks it as a link."""
    async with _connect_for_path(call, (await call.read_message(PathRequest)).path) as (guest, path):
        return {"entry": dump_entry(await guest.inspect(path)) | {"isSymlink": False}}


async def list_folder(call: EnvdCall) -> Reply:
    request = await call.read_message(ListDirRequest)
    async with _connect_for_path(call, request.path) as (guest, path):
        return {"entries": [dump_entry(each) for each in await guest.walk(path, request.depth)]}


async def make_folder(call: EnvdCall) -> Reply:
    async with _connect_for_path(call, (await call.read_message(PathRequest)).path) as (guest, path):
        return {"entry": dump_entry(await guest.make_folder(path))}


async def move(call: EnvdCall) -> Reply:
    request = await call.read_message(MoveRequest)
    async with _connect_for_path(call, request.source) as (guest, path):
        return {"entry": dump_entry(await guest.move(path, files.locate_anywhere(request.destination).path))}


async def remove(call: EnvdCall) -> Reply:
    """Delete the path. It is not an error if nothing is there."""
    path = (await call.read_message(PathRequest)).path
    with suppress(NotFound), prefix_errors(path):
        await files.delete(call.session, files.locate_anywhere(path), call.user)
    return {}


async def create_watch(call: EnvdCall) -> Reply:
    request, watch_id = await call.read_message(WatchDirRequest), new_id("watch")
    async with _connect_for_path(call, request.path) as (guest, path):
        await guest.watch(watch_id, path, recursive=request.recursive, with_entries=request.include_entry)
    return {"watcherId": watch_id}


async def read_watch(call: EnvdCall) -> Reply:
    """Return the events that a watch has collected. This does not count as activity."""
    watch_id = (await call.read_message(WatcherRequest)).watcher_id
    async with guest_connection(call.session, is_activity=False) as guest:
        return {"events": [_dump_event(change) for change in await guest.changes(watch_id)]}


async def remove_watch(call: EnvdCall) -> Reply:
    watch_id = (await call.read_message(WatcherRequest)).watcher_id
    async with guest_connection(call.session, is_activity=False) as guest:
        await guest.unwatch(watch_id)
    return {}


async def stream_watch(call: EnvdCall) -> Stream:
    """Watch a folder and yield its events, or keepalives, until the stream is closed."""
    watch_id = (await create_watch(call))["watcherId"]
    async with guest_connection(call.session, is_activity=False) as guest:
        try:
            yield {"start": {}}
            while True:
                changes = await guest.changes(watch_id, WATCH_WAIT_S)
                replies = [{"filesystem": _dump_event(change)} for change in changes]
                for reply in replies or [{"keepalive": {}}]:
                    yield reply
                await asyncio.sleep(0.01 if replies else 0.1)  # A hostile guest could answer without waiting.
        finally:
            with suppress(KimoError):  # The guest removes an abandoned watch when it needs the room.
                await guest.with_timeout(0.5).unwatch(watch_id)


PROCEDURES: dict[str, Procedure] = {
    "filesystem.Filesystem/Stat": stat_path,
    "filesystem.Filesystem/ListDir": list_folder,
    "filesystem.Filesystem/MakeDir": make_folder,
    "filesystem.Filesystem/Move": move,
    "filesystem.Filesystem/Remove": remove,
    "filesystem.Filesystem/CreateWatcher": create_watch,
    "filesystem.Filesystem/GetWatcherEvents": read_watch,
    "filesystem.Filesystem/RemoveWatcher": remove_watch,
    "filesystem.Filesystem/WatchDir": stream_watch,
}


def dump_entry(entry: FileDetails) -> Reply:
    """Return a file's details as E2B's EntryInfo. A symbolic link has the type of its target."""
    return {
        "name": unquote(entry.name),
        "path": unquote(entry.path),
        "type": FILE_TYPES.get(entry.target_type or entry.type, "FILE_TYPE_SYMLINK"),
        "size": entry.size,
        "mode": entry.mode & 0o777,
        "permissions": stat.filemode(TYPE_BITS.get(entry.type, stat.S_IFREG) | entry.mode & 0o7777),
        "owner": unquote(entry.owner),
        "group": unquote(entry.group),
        "modifiedTime": datetime.fromtimestamp(entry.modified, UTC),
        "isSymlink": entry.type == "link",
        "symlinkTarget": entry.target and unquote(entry.target),
        "metadata": {unquote(name): unquote(value) for name, value in entry.labels.items()},
    }


@contextmanager
def prefix_errors(path: str) -> Iterator[None]:
    """Put the path before the message of an Invalid or NotFound, since the guest's errors do not name it."""
    try:
        yield
    except (Invalid, NotFound) as error:
        raise type(error)(f"{path[:200]!r}: {error.message}") from None


@asynccontextmanager
async def _connect_for_path(call: EnvdCall, path: str) -> AsyncIterator[tuple[Guest, str]]:
    """Yield the session's connected guest, and the path in the guest's form. Errors name the path."""
    with prefix_errors(path):
        quoted = files.locate_anywhere(path).path
        async with guest_connection(call.session, user=call.user) as guest:
            yield guest, quoted


def _dump_event(change: FileChange) -> Reply:
    entry = dump_entry(change.entry) if change.entry else None
    return {"name": unquote(change.path), "type": f"EVENT_TYPE_{change.kind.upper()}", "entry": entry}
