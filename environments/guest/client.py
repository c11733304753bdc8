"""The client for a guest's calls. Each call has its own connection, so any number can run at once.

Call names and argument names are part of the protocol. Any call may raise Unreachable.
"""

import socket
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import msgspec

from environments.guest import replies
from environments.guest.channel import GuestChannel, Unreachable
from environments.guest.program.wire import CHUNK_BYTES
from environments.guest.replies import FileDetails, FileReply, Job, ProcessInfo, ProcessOutput, StatusReply
from kimo.core.errors import KimoError, TooLarge

T = TypeVar("T")
AnyPage = replies.ProcessPage | replies.FilePage | replies.ChangePage
JobStream = AsyncGenerator[ProcessInfo | ProcessOutput, None]

# How much longer than its timeout a call may wait for a reply.
DISK_WAIT_S = 60
WRITE_WAIT_S = 3
# For a helper pod's work on a whole workspace.
TREE_WAIT_S = 1800
LISTEN_WAIT_S = 30
FOLDERS_PER_CALL = 500
# For a reply in many frames, which a hostile guest would never end.
MAX_LIST_BYTES = 32 * 2**20
# The calls that are made as a user. The others are about a process or a watch, whoever has started it.
CALLS_WITH_USER = {
    *("start", "start_job", "get_file", "put_file", "put_link", "delete_file"),
    *("inspect", "walk", "move", "make_folder", "watch"),
}


@dataclass(frozen=True)
class Command:
    id: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    limit: int
    """How many bytes of each output stream the guest keeps."""
    timeout_s: float | None = None
    size: tuple[int, int] | None = None
    """Columns and rows, for a terminal."""


class Location(NamedTuple):
    root: str
    """The variable that names the folder where `path` starts, such as WORKSPACE, or else ANYWHERE."""
    path: str
    """Percent-encoded."""


@dataclass(frozen=True)
class Guest:
    host: str
    port: int
    token: str = field(repr=False)
    timeout_s: float = 5
    """For each step of a call: connecting, and sending or receiving a frame."""
    old_tokens: tuple[str, ...] = field(default=(), repr=False)
    """One of these is the guest's if it was started before the secret key was rotated."""
    user: str = ""
    """The name of the account for commands and file calls. Empty means the pod's default user."""

    def as_user(self, user: str) -> "Guest":
        """Return a client whose commands and file calls are that user's.

        They raise Invalid if the pod has no such account, and OnlyOneUser if it cannot be used.
        """
        return replace(self, user=user)

    def with_timeout(self, timeout_s: float) -> "Guest":
        return replace(self, timeout_s=timeout_s)

    async def hello(self) -> str:
        """Return the guest's boot id, which differs each time that a guest is started."""
        return (await self._call("hello", replies.HelloReply)).boot

    async def probe_boot_id(self) -> str | None:
        """Return the guest's boot id, or None if it does not answer in time."""
        with suppress(KimoError):
            return await self.hello()
        return None

    async def start(
        self, boot: str, command: Command, stdin: bytes | None = b"", linger_s: float = 0
    ) -> ProcessOutput:
        """Start the command at most once, and return its output after up to `linger_s`.

        With None for `stdin`, the input stays open. Raises UnknownProcess if the guest has another boot id.
        """
        arguments = {**asdict(command), "boot": boot, "linger_s": linger_s}
        if stdin is None:
            arguments["data"] = None
        async with self._request("start", stdin or b"", **arguments) as channel:
            return await _receive_output(channel, linger_s)

    async def read(
        self, id: str, offsets: Sequence[int], wait_s: float = 0, linger_s: float = 0
    ) -> ProcessOutput:
        """Return stdout and stderr from `offsets`, after up to `wait_s` for any and `linger_s` for more."""
        async with self._request("read", id=id, offsets=offsets, wait_s=wait_s, linger_s=linger_s) as channel:
            return await _receive_output(channel, wait_s + linger_s)

    def start_job(self, command: Command, job: Job, *, has_input: bool) -> JobStream:
        """Start a job, a process with no row in Kimo. Yield its description, and then all of its output."""
        return self._stream("start_job", **asdict(command), job=msgspec.to_builtins(job), has_input=has_input)

    def listen(self, pid: int) -> JobStream:
        """Yield a job's description, and then its output from now on. The job waits for a slow caller."""
        return self._stream("listen", id=pid)

    async def write(
        self, id: str | int, data: bytes, idempotency_key: str = "", wait_s: float = WRITE_WAIT_S
    ) -> ProcessInfo:
        """Write to a process's stdin, and describe the process. A `wait_s` of 0 sets the guest no limit."""
        async with self._request("write", data, id=id, once=idempotency_key, wait_s=wait_s) as channel:
            return (await channel.receive(ProcessInfo, wait_s))[0]

    async def close_input(self, id: str | int) -> None:
        await self._call("close_input", StatusReply, id=id)

    async def kill(self, pid: int) -> None:
        await self._call("kill", StatusReply, id=pid)

    async def resize(self, id: str | int, size: tuple[int, int]) -> ProcessInfo:
        return await self._call("resize", ProcessInfo, id=id, size=size)

    async def signal(self, id: str, name: str, idempotency_key: str = "") -> ProcessInfo:
        """Send the named signal to a terminal's foreground job, and describe the terminal."""
        return await self._call("signal", ProcessInfo, id=id, name=name, once=idempotency_key)

    async def describe(self, id: str) -> ProcessInfo:
        return await self._call("describe", ProcessInfo, id=id)

    async def processes(self) -> list[ProcessInfo]:
        return await self._collect("processes", replies.ProcessPage)

    async def tunnel(self, port: int) -> socket.socket:
        """Return a connection to that port. Raises NotFound unless a process of the pod listens there."""
        async with self._request("tunnel", port=port) as channel:
            await channel.receive(StatusReply)
            return channel.duplicate_socket()

    async def cpu_seconds(self) -> float:
        """Return the CPU time that the pod's processes have used."""
        return (await self._call("cpu_seconds", replies.CpuTimeReply)).seconds

    async def discard(self, id: str) -> None:
        """Have the guest kill the process if it runs, forget it, and never start one with that id."""
        await self._call("discard", StatusReply, id=id)

    async def freeze(self, sequence: int, *, frozen: bool) -> None:
        """Stop or continue the pod's processes, unless the guest has seen a higher sequence number."""
        await self._call("freeze", StatusReply, turn=sequence, frozen=frozen)

    async def get_file(self, at: Location, after: str, limit: int) -> AsyncGenerator[FileReply | bytes, None]:
        """Yield the entry, and then all of a file's bytes. `after` and `limit` choose a page of a folder."""
        async with self._request("get_file", **at._asdict(), after=after, limit=limit) as channel:
            found, _ = await channel.receive(FileReply, DISK_WAIT_S)
            yield found
            remaining = found.entry.size if found.entry.type == "file" else 0
            while remaining:
                if not (chunk := (await channel.receive(StatusReply, DISK_WAIT_S))[1][:remaining]):
                    raise Unreachable("The file shrank while it was being read.")
                remaining -= len(chunk)
                yield chunk

    async def put_file(
        self,
        at: Location,
        content: AsyncIterable[bytes],
        mode: int | None,
        labels: dict[str, str] | None = None,
    ) -> FileReply:
        """Stream the content to a file, and return its entry. An old file stays until all has arrived."""
        arguments = {**at._asdict(), "mode": mode, "labels": labels or {}}
        async with self.with_timeout(DISK_WAIT_S)._request("put_file", **arguments) as channel:
            await channel.receive(StatusReply)
            with suppress(Unreachable):  # The guest may have sent an error before it hung up.
                async for chunk in content:
                    for start in range(0, len(chunk), CHUNK_BYTES):
                        await channel.send({}, chunk[start : start + CHUNK_BYTES])
                await channel.send({})
            return (await channel.receive(FileReply))[0]

    async def put_link(self, at: Location, target: str) -> FileReply:
        """Make a symlink to `target`, which is percent-encoded, and return its entry."""
        return await self._call("put_link", FileReply, DISK_WAIT_S, **at._asdict(), target=target)

    async def delete_file(self, at: Location) -> FileReply:
        return await self._call("delete_file", FileReply, DISK_WAIT_S, **at._asdict())

    async def inspect(self, path: str) -> FileDetails:
        return await self._call("inspect", FileDetails, path=path)

    async def walk(self, path: str, depth: int) -> list[FileDetails]:
        """Return the details of a folder's entries, down to `depth` levels."""
        return await self._collect("walk", replies.FilePage, DISK_WAIT_S, path=path, depth=depth)

    async def move(self, path: str, to: str) -> FileDetails:
        return await self._call("move", FileDetails, DISK_WAIT_S, path=path, to=to)

    async def make_folder(self, path: str) -> FileDetails:
        return await self._call("make_folder", FileDetails, DISK_WAIT_S, path=path)

    async def watch(self, id: str, path: str, *, recursive: bool, with_entries: bool) -> None:
        """Have the guest queue a folder's changes under that id, with files' details if `with_entries`."""
        arguments = {"id": id, "path": path, "recursive": recursive, "with_entries": with_entries}
        await self._call("watch", StatusReply, DISK_WAIT_S, **arguments)

    async def changes(self, id: str, wait_s: float = 0) -> list[replies.FileChange]:
        """Return a watch's file changes since the last call, waiting up to `wait_s` for the first."""
        return await self._collect("changes", replies.ChangePage, wait_s, id=id, wait_s=wait_s)

    async def unwatch(self, id: str) -> None:
        await self._call("unwatch", StatusReply, id=id)

    async def capture(self) -> AsyncGenerator[tuple[replies.TreePart, bytes], None]:
        """Yield the frames of the workspace's tree. The pod is frozen until the last, or the caller stops."""
        async with self._request("capture") as channel:
            while True:
                part, data = await channel.receive(replies.TreePart, DISK_WAIT_S)
                yield part, data
                if part.is_last:
                    return

    async def has_manifest(self, revision: int) -> bool:
        """Ask a helper pod whether it has a record of the files that were delivered into that revision."""
        reply = await self._call("describe_revision", replies.RevisionReply, DISK_WAIT_S, revision=revision)
        return reply.has_manifest

    async def read_manifest(self, revision: int) -> bytes:
        """Return a helper pod's record of the files that were delivered into that revision."""
        chunks = []
        async with self._request("send_manifest", revision=revision) as channel:
            while chunk := (await channel.receive(StatusReply, DISK_WAIT_S))[1]:
                chunks.append(chunk)
        return b"".join(chunks)

    async def apply(
        self, current: int, revision: int, *, replace: bool, is_delivery: bool
    ) -> replies.ApplyReply:
        """Have a helper pod build `revision` from `current` and the staged trees. Return the conflicts."""
        arguments = {"current": current, "revision": revision, "replace": replace, "is_delivery": is_delivery}
        return await self._call("apply", replies.ApplyReply, TREE_WAIT_S, **arguments)

    async def measure(self, limits: dict[str, int]) -> dict[str, int]:
        """Return how many bytes each of these folders takes. It stops counting past each limit."""
        sizes: list[int] = []
        pairs = list(limits.items())
        for start in range(0, len(pairs), FOLDERS_PER_CALL):
            batch = dict(pairs[start : start + FOLDERS_PER_CALL])
            sizes += (await self._call("measure", replies.SizesReply, TREE_WAIT_S, limits=batch)).sizes
        return dict(zip(limits, sizes, strict=False))

    async def open_tree_upload(self, request: dict[str, Any]) -> GuestChannel:
        """Send a request to a restore receiver or a helper pod's `stage`, and return the accepted channel.

        The caller sends a tree on the channel, awaits the final reply, and closes it.
        """
        channel = GuestChannel(self.timeout_s)
        try:
            await channel.open(self.host, self.port, self.token, *self.old_tokens)
            await channel.send(request)
            await channel.receive(StatusReply)
        except BaseException:
            channel.close()
            raise
        channel.timeout_s = DISK_WAIT_S
        return channel

    async def _call(self, call: str, reply_type: type[T], wait_s: float = 0, /, **arguments: Any) -> T:
        """Make a call, and return its one reply, which may take `wait_s` longer than the timeout."""
        async with self._request(call, **arguments) as channel:
            return (await channel.receive(reply_type, wait_s))[0]

    async def _collect(
        self, call: str, page_type: type[AnyPage], wait_s: float = 0, /, **arguments: Any
    ) -> list:
        """Make a call, and return the items of all its pages. Raises TooLarge past MAX_LIST_BYTES."""
        items: list = []
        async with self._request(call, **arguments) as channel:
            while page := (await channel.receive(page_type, wait_s))[0].items:
                items += page
                if channel.received_bytes > MAX_LIST_BYTES:
                    raise TooLarge(f"The list is longer than {MAX_LIST_BYTES // 2**20} MiB. Ask for less.")
        return items

    async def _stream(self, call: str, **arguments: Any) -> JobStream:
        """Make a call about a job. Yield the job's description, and then its output until it ends."""
        async with self._request(call, **arguments) as channel:
            yield (await channel.receive(ProcessInfo))[0]
            while True:
                output = await _receive_output(channel, LISTEN_WAIT_S)
                yield output
                if output.ending:
                    return

    @asynccontextmanager
    async def _request(
        self, call: str, data: bytes = b"", /, **arguments: Any
    ) -> AsyncIterator[GuestChannel]:
        """Connect, send the request, and yield the channel for its replies."""
        if self.user and call in CALLS_WITH_USER:
            arguments["user"] = self.user
        with closing(GuestChannel(self.timeout_s)) as channel:
            await channel.open(self.host, self.port, self.token, *self.old_tokens)
            await channel.send({"call": call, **arguments}, data)
            yield channel


async def _receive_output(channel: GuestChannel, wait_s: float) -> ProcessOutput:
    """Receive one frame of a process's output, and split its data into stdout and stderr."""
    reply, data = await channel.receive(replies.ReadReply, wait_s)
    (stdout_offset, stdout_bytes), (stderr_offset, _) = reply.spans
    stdout = replies.OutputChunk(stdout_offset, data[:stdout_bytes])
    stderr = replies.OutputChunk(stderr_offset, data[stdout_bytes:])
    return ProcessOutput(stdout, stderr, reply.truncated, reply.ending)
