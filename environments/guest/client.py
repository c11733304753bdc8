"""The calls that a guest takes. Each has a connection of its own, so any number can run side by side."""

import socket
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import msgspec

from environments.guest.answers import (
    Answer,
    Applied,
    Change,
    Changes,
    CpuTime,
    Details,
    Found,
    Hello,
    Job,
    Listing,
    Names,
    Piece,
    Process,
    Processes,
    Progress,
    Reading,
    Revision,
    TreePart,
)
from environments.guest.link import Link, Unreachable
from environments.guest.program.wire import PIECE_BYTES
from kimo.core.errors import KimoError, TooLarge

T = TypeVar("T")
DISK_S = 60
WRITE_S = 3
# For a helper pod's work on a whole workspace.
TREE_S = 1800
LISTEN_S = 30
# Of an answer in many frames, which a hostile guest would never end.
MAX_LIST_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Command:
    id: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    limit: int
    """How much of each stream the guest keeps."""
    timeout_s: float | None = None
    size: tuple[int, int] | None = None
    """Columns and rows, for a terminal."""


class Location(NamedTuple):
    root: str
    """The variable that names a folder."""
    path: str
    """Percent-encoded."""


@dataclass(frozen=True)
class Guest:
    host: str
    port: int
    token: str = field(repr=False)
    patience_s: float = 5

    def within(self, patience_s: float) -> "Guest":
        return replace(self, patience_s=patience_s)

    async def hello(self) -> str:
        """Its boot: a name that no other guest has, before or after it."""
        return (await self._call("hello", Hello))[0].boot

    async def boot_if_any(self) -> str | None:
        with suppress(KimoError):
            return await self.hello()
        return None

    async def start(
        self, boot: str, command: Command, stdin: bytes | None = b"", linger_s: float = 0
    ) -> Progress:
        """Start the command at most once. With None for `stdin`, its input stays open for `write`."""
        arguments = {**asdict(command), "boot": boot, "linger_s": linger_s}
        if stdin is None:
            arguments["data"] = None
        return _progress(*await self._call("start", Reading, stdin or b"", linger_s, **arguments))

    async def read(self, id: str, offsets: Sequence[int], wait_s: float = 0, linger_s: float = 0) -> Progress:
        """Attach from these offsets of its two streams."""
        arguments = {"id": id, "offsets": offsets, "wait_s": wait_s, "linger_s": linger_s}
        return _progress(*await self._call("read", Reading, b"", wait_s + linger_s, **arguments))

    def start_job(
        self, command: Command, job: Job, *, has_input: bool
    ) -> AsyncGenerator[Process | Progress, None]:
        """As `listen`, from its first byte on. A job has no record, and is known by its pid."""
        return self._listen("start_job", **asdict(command), job=msgspec.to_builtins(job), has_input=has_input)

    def listen(self, pid: int) -> AsyncGenerator[Process | Progress, None]:
        """Yields the job, and then all that it writes from now on. It waits for a caller who is slow."""
        return self._listen("listen", id=pid)

    async def write(self, id: str | int, data: bytes, once: str = "", wait_s: float = WRITE_S) -> Process:
        """Write to the process's input. With a `wait_s` of 0, the guest waits for as long as that is open."""
        return (await self._call("write", Process, data, wait_s, id=id, once=once, wait_s=wait_s))[0]

    async def close_input(self, id: str | int) -> None:
        await self._call("close_input", Answer, id=id)

    async def kill(self, pid: int) -> None:
        await self._call("kill", Answer, id=pid)

    async def resize(self, id: str | int, size: tuple[int, int]) -> Process:
        return (await self._call("resize", Process, id=id, size=size))[0]

    async def signal(self, id: str, name: str, once: str = "") -> Process:
        return (await self._call("signal", Process, id=id, name=name, once=once))[0]

    async def describe(self, id: str) -> Process:
        return (await self._call("describe", Process, id=id))[0]

    async def processes(self) -> list[Process]:
        return await self._collect("processes", Processes, lambda part: part.processes)

    async def tunnel(self, port: int) -> socket.socket:
        """A connection to what listens on that port, if that is one of the pod's own processes."""
        async with self._asking("tunnel", port=port) as link:
            await link.receive(Answer)
            return link.unframed()

    async def cpu_seconds(self) -> float:
        """Return the CPU time that the pod's processes have used."""
        return (await self._call("cpu_seconds", CpuTime))[0].seconds

    async def discard(self, id: str) -> None:
        await self._call("discard", Answer, id=id)

    async def freeze(self, turn: int, *, frozen: bool) -> None:
        await self._call("freeze", Answer, turn=turn, frozen=frozen)

    async def get_file(self, at: Location, after: str, limit: int) -> AsyncGenerator[Found | bytes, None]:
        """Yields what it is, and then a file's bytes: as many as that said, or it raises."""
        async with self._asking("get_file", **at._asdict(), after=after, limit=limit) as link:
            found, _ = await link.receive(Found, DISK_S)
            yield found
            left = found.entry.size if found.entry.type == "file" else 0
            while left:
                if not (piece := (await link.receive(Answer, DISK_S))[1][:left]):
                    raise Unreachable("The file shrank while it was being read.")
                left -= len(piece)
                yield piece

    async def put_file(
        self,
        at: Location,
        content: AsyncIterable[bytes],
        mode: int | None,
        labels: dict[str, str] | None = None,
    ) -> Found:
        arguments = {**at._asdict(), "mode": mode, "labels": labels or {}}
        async with self.within(DISK_S)._asking("put_file", **arguments) as link:
            await link.receive(Answer)
            with suppress(Unreachable):  # The guest may have said why it hung up.
                async for chunk in content:
                    for start in range(0, len(chunk), PIECE_BYTES):
                        await link.send({}, chunk[start : start + PIECE_BYTES])
                await link.send({})
            return (await link.receive(Found))[0]

    async def put_link(self, at: Location, target: str) -> Found:
        """Make a symbolic link that holds `target`, which is percent-encoded."""
        return (await self._call("put_link", Found, b"", DISK_S, **at._asdict(), target=target))[0]

    async def delete_file(self, at: Location) -> Found:
        return (await self._call("delete_file", Found, b"", DISK_S, **at._asdict()))[0]

    async def inspect(self, path: str) -> Details:
        return (await self._call("inspect", Details, path=path))[0]

    async def walk(self, path: str, depth: int) -> list[Details]:
        return await self._collect("walk", Listing, lambda part: part.entries, DISK_S, path=path, depth=depth)

    async def move(self, path: str, to: str) -> Details:
        return (await self._call("move", Details, b"", DISK_S, path=path, to=to))[0]

    async def make_folder(self, path: str) -> Details:
        return (await self._call("make_folder", Details, b"", DISK_S, path=path))[0]

    async def watch(self, id: str, path: str, *, recursive: bool, with_entries: bool) -> None:
        arguments = {"id": id, "path": path, "recursive": recursive, "with_entries": with_entries}
        await self._call("watch", Answer, b"", DISK_S, **arguments)

    async def changes(self, id: str, wait_s: float = 0) -> list[Change]:
        return await self._collect(
            "changes", Changes, lambda part: part.changes, wait_s, id=id, wait_s=wait_s
        )

    async def unwatch(self, id: str) -> None:
        await self._call("unwatch", Answer, id=id)

    async def capture(self) -> AsyncGenerator[tuple[TreePart, bytes], None]:
        """The workspace, as a tree. The pod is frozen until the last part, or until the caller stops."""
        async with self._asking("capture") as link:
            while True:
                part, data = await link.receive(TreePart, DISK_S)
                yield part, data
                if part.is_last:
                    return

    async def has_manifest(self, revision: int) -> bool:
        """Ask a helper pod whether it is known what was delivered into that revision."""
        answer, _ = await self._call("describe_revision", Revision, b"", DISK_S, revision=revision)
        return answer.has_manifest

    async def read_manifest(self, revision: int) -> bytes:
        """Return a helper pod's record of what was delivered into that revision."""
        pieces = []
        async with self._asking("send_manifest", revision=revision) as link:
            while piece := (await link.receive(Answer, DISK_S))[1]:
                pieces.append(piece)
        return b"".join(pieces)

    async def apply(self, current: int, revision: int, *, replace: bool, is_delivery: bool) -> Applied:
        """Have a helper pod make a revision from the current one and the trees that were staged for it."""
        arguments = {"current": current, "revision": revision, "replace": replace, "is_delivery": is_delivery}
        return (await self._call("apply", Applied, b"", TREE_S, **arguments))[0]

    async def find_oversized(self, limits: dict[str, int]) -> list[str]:
        """Ask a helper pod which of these workspaces take more bytes than their limits."""
        return (await self._call("find_oversized", Names, b"", TREE_S, limits=limits))[0].names

    async def begin_tree(self, request: dict[str, Any]) -> Link:
        """Open a call to an intake, or a helper's `stage`. The caller sends a tree, and awaits an answer."""
        link = Link(self.patience_s)
        try:
            await link.open(self.host, self.port, self.token)
            await link.send(request)
            await link.receive(Answer)
        except BaseException:
            link.close()
            raise
        link.patience_s = DISK_S
        return link

    async def _call(
        self, call: str, shape: type[T], data: bytes = b"", takes_s: float = 0, /, **arguments: Any
    ) -> tuple[T, bytes]:
        async with self._asking(call, data, **arguments) as link:
            return await link.receive(shape, takes_s)

    async def _collect(
        self,
        call: str,
        shape: type[T],
        items: Callable[[T], list[Any]],
        takes_s: float = 0,
        /,
        **arguments: Any,
    ) -> list[Any]:
        found = []
        async with self._asking(call, **arguments) as link:
            while part := items((await link.receive(shape, takes_s))[0]):
                found += part
                if link.received_bytes > MAX_LIST_BYTES:
                    raise TooLarge(f"The list is longer than {MAX_LIST_BYTES // 2**20} MiB. Ask for less.")
        return found

    async def _listen(self, call: str, **arguments: Any) -> AsyncGenerator[Process | Progress, None]:
        async with self._asking(call, **arguments) as link:
            yield (await link.receive(Process))[0]
            while True:
                yield (progress := _progress(*await link.receive(Reading, LISTEN_S)))
                if progress.ending:
                    return

    @asynccontextmanager
    async def _asking(self, call: str, data: bytes = b"", /, **arguments: Any) -> AsyncIterator[Link]:
        with closing(Link(self.patience_s)) as link:
            await link.open(self.host, self.port, self.token)
            await link.send({"call": call, **arguments}, data)
            yield link


def _progress(reading: Reading, data: bytes) -> Progress:
    (out_at, out_size), (err_at, _) = reading.spans
    stdout, stderr = Piece(out_at, data[:out_size]), Piece(err_at, data[out_size:])
    return Progress(stdout, stderr, reading.truncated, reading.ending)
