"""A pod's namespaces, and the processes in them."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from kimo.core.orphans import signal_group


class Process:
    def __init__(self, pid, status):
        self.root = None
        with suppress(psutil.Error, ValueError):  # It may have ended already.
            self.root = psutil.Process(pid)
        self.exit = asyncio.ensure_future(self._wait(status))

    async def _wait(self, status):
        return int(await (await reader_of(status)).read() or 137)

    def tree(self):
        # Once it has ended, its id may be another's.
        found = [self.root] if self.root and self.root.is_running() else []
        for process in found:
            with suppress(OSError, psutil.Error):
                for children in Path(f"/proc/{process.pid}/task").glob("*/children"):
                    found.extend(psutil.Process(int(pid)) for pid in children.read_text().split())
        return found

    def programs(self):
        found = []
        for process in self.tree():
            with suppress(psutil.Error):
                found += [process] if process.name() != "bwrap" else []
        return found

    def terminate(self):
        for main in self.programs()[:1]:
            with suppress(psutil.Error):
                main.terminate()

    def kill(self):
        for process in self.tree():
            with suppress(psutil.Error):
                process.kill()
        if self.root and not psutil.pid_exists(self.root.pid):
            signal_group(self.root.pid, signal.SIGKILL)  # What it left behind in a shared pid namespace.

    def memory(self):
        total = 0
        for process in self.programs():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total


class Sandbox:
    def __init__(self, bwrap, ip):
        self.bwrap, self.ip, self.turn = bwrap, ip, asyncio.Lock()

    async def start(self, *, shared_pids):
        self.line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.line.setblocking(False)
        with theirs:
            self.first = await asyncio.create_subprocess_exec(
                *(
                    self.bwrap,
                    "--die-with-parent",
                    "--unshare-user",
                    "--uid",
                    "1",
                    "--gid",
                    "1",
                    "--unshare-net",
                ),
                *("--dev-bind", "/", "/", *(("--unshare-pid", "--proc", "/proc") if shared_pids else ())),
                *(sys.executable, "-IS", Path(__file__).with_name("first.py"), str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                env={},
            )

    async def stop(self):
        async with self.turn:
            self.line.close()
        await self.first.wait()

    async def spawn(self, argv, stdin, stdout, stderr):
        status, theirs = os.pipe()
        try:
            handle = await self._ask(argv, [stdin, stdout, stderr, theirs])
        finally:
            os.close(theirs)
        # The first process knows it by another number, if the pod has its own pid namespace.
        pid = int(re.search(r"^Pid:\s*(-?\d+)", Path(f"/proc/self/fdinfo/{handle}").read_text(), re.M)[1])
        os.close(handle)
        return Process(pid, status)

    async def connect(self, port):
        """To the pod's own address, so that an app which listens only on 127.0.0.1 is out of reach."""
        inside = socket.socket(fileno=await asyncio.shield(self._ask([], [])))
        inside.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(inside, (self.ip, port))
        except BaseException:
            inside.close()
            raise
        return await asyncio.open_connection(sock=inside)

    async def _ask(self, argv, descriptors):
        loop = asyncio.get_running_loop()
        async with self.turn:
            socket.send_fds(self.line, [json.dumps(argv).encode()], descriptors)
            readable = asyncio.Event()
            loop.add_reader(self.line, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self.line)
            if not (made := socket.recv_fds(self.line, 1, 1)[1]):
                raise ConnectionResetError("The pod's first process has gone")
            return made[0]


async def reader_of(descriptor):
    reader = asyncio.StreamReader()
    pipe = os.fdopen(descriptor, "rb", 0)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
    return reader
