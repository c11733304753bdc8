"""Looking at files, moving them and watching them."""

import asyncio
import stat
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import unquote

from msgspec import Meta

from environments.compat.e2b.connect import Call, Message, Procedure, Reply, Stream
from environments.guest.answers import Change, Details
from environments.guest.client import Guest
from environments.runs import files
from environments.runs.connections import guest_connection
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid, KimoError, NotFound

WATCH_WAIT_S = 10
TYPES = {"folder": "FILE_TYPE_DIRECTORY", "file": "FILE_TYPE_FILE", "other": "FILE_TYPE_FILE"}
TYPE_BITS = {"folder": stat.S_IFDIR, "link": stat.S_IFLNK}


class Place(Message):
    path: str = ""


class Depth(Place):
    depth: Annotated[int, Meta(ge=0)] = 1


class Move(Message):
    source: str
    destination: str


class Watch(Place):
    recursive: bool = False
    include_entry: bool = False


class Watcher(Message):
    watcher_id: str


async def inspect(call: Call) -> Reply:
    async with _at(call, (await call.message(Place)).path) as (guest, path):
        return {"entry": describe(await guest.inspect(path))}


async def list_folder(call: Call) -> Reply:
    asked = await call.message(Depth)
    async with _at(call, asked.path) as (guest, path):
        return {"entries": [describe(each) for each in await guest.walk(path, asked.depth)]}


async def make_folder(call: Call) -> Reply:
    async with _at(call, (await call.message(Place)).path) as (guest, path):
        return {"entry": describe(await guest.make_folder(path))}


async def move(call: Call) -> Reply:
    asked = await call.message(Move)
    async with _at(call, asked.source) as (guest, path):
        return {"entry": describe(await guest.move(path, files.anywhere(asked.destination).path))}


async def remove(call: Call) -> Reply:
    path = (await call.message(Place)).path
    with suppress(NotFound), naming(path):
        await files.delete(call.session, files.anywhere(path))
    return {}


async def begin_watch(call: Call) -> Reply:
    asked, watch_id = await call.message(Watch), new_id("watch")
    async with _at(call, asked.path) as (guest, path):
        await guest.watch(watch_id, path, recursive=asked.recursive, with_entries=asked.include_entry)
    return {"watcherId": watch_id}


async def read_watch(call: Call) -> Reply:
    watch_id = (await call.message(Watcher)).watcher_id
    async with guest_connection(call.session, is_activity=False) as guest:
        return {"events": [_event(change) for change in await guest.changes(watch_id)]}


async def end_watch(call: Call) -> Reply:
    watch_id = (await call.message(Watcher)).watcher_id
    async with guest_connection(call.session, is_activity=False) as guest:
        await guest.unwatch(watch_id)
    return {}


async def watch(call: Call) -> Stream:
    watch_id = (await begin_watch(call))["watcherId"]
    async with guest_connection(call.session, is_activity=False) as guest:
        try:
            yield {"start": {}}
            while True:
                replies = [
                    {"filesystem": _event(each)} for each in await guest.changes(watch_id, WATCH_WAIT_S)
                ]
                for reply in replies or [{"keepalive": {}}]:
                    yield reply
                await asyncio.sleep(0.01 if replies else 0.1)  # A hostile guest need not wait as it should.
        finally:
            with suppress(KimoError):  # The guest drops one that is abandoned when it needs the room.
                await guest.within(0.5).unwatch(watch_id)


PROCEDURES: dict[str, Procedure] = {
    "filesystem.Filesystem/Stat": inspect,
    "filesystem.Filesystem/ListDir": list_folder,
    "filesystem.Filesystem/MakeDir": make_folder,
    "filesystem.Filesystem/Move": move,
    "filesystem.Filesystem/Remove": remove,
    "filesystem.Filesystem/CreateWatcher": begin_watch,
    "filesystem.Filesystem/GetWatcherEvents": read_watch,
    "filesystem.Filesystem/RemoveWatcher": end_watch,
    "filesystem.Filesystem/WatchDir": watch,
}


def describe(entry: Details) -> Reply:
    """A link has the type of what it leads to."""
    return {
        "name": unquote(entry.name),
        "path": unquote(entry.path),
        "type": TYPES.get(entry.target_type or entry.type, "FILE_TYPE_SYMLINK"),
        "size": entry.size,
        "mode": entry.mode & 0o777,
        "permissions": stat.filemode(TYPE_BITS.get(entry.type, stat.S_IFREG) | entry.mode & 0o7777),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": datetime.fromtimestamp(entry.modified, UTC),
        "isSymlink": entry.type == "link",
        "symlinkTarget": entry.target and unquote(entry.target),
        "metadata": {unquote(name): unquote(value) for name, value in entry.labels.items()},
    }


@contextmanager
def naming(path: str) -> Iterator[None]:
    """The guest says what is wrong, and not with what."""
    try:
        yield
    except (Invalid, NotFound) as error:
        raise type(error)(f"{path[:200]!r}: {error.message}") from None


@asynccontextmanager
async def _at(call: Call, path: str) -> AsyncIterator[tuple[Guest, str]]:
    with naming(path):
        quoted = files.anywhere(path).path
        async with guest_connection(call.session) as guest:
            yield guest, quoted


def _event(change: Change) -> Reply:
    entry = change.entry and describe(change.entry)
    return {"name": unquote(change.path), "type": f"EVENT_TYPE_{change.kind.upper()}", "entry": entry}
