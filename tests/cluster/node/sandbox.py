"""A pod's namespaces, and the processes in them."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from environments.runtime.local.process_trees import is_alive, send_signal, tree_of

KILLED = 137


def process_tree(root):
    # The id of a process that has exited may have been reused.
    return tree_of(root.pid) if root and root.is_running() else []


class Process:
    def __init__(self, root, reader, writer):
        self.root, self.exit = root, asyncio.ensure_future(self._wait(reader, writer))

    async def _wait(self, reader, writer):
        try:
            # As with containerd's shim, the time is that of the exit, however late the node reads it.
            code, exited_at = (await reader.readline()).split() or (KILLED, time.time())
            self.exited_at = float(exited_at)
            return int(code)
        finally:
            writer.close()

    def is_alive(self):
        return bool(self.root) and self.root.is_running() and is_alive(self.root.pid)

    def programs(self):
        found = []
        for process in process_tree(self.root):
            with suppress(psutil.Error):
                found += [process] if process.name() != "bwrap" else []
        return found

    def terminate(self):
        for main in self.programs()[:1]:
            with suppress(psutil.Error):
                main.terminate()

    def kill(self):
        send_signal(signal.SIGKILL, process_tree(self.root))


class Sandbox:
    def __init__(self, bwrap, ip):
        self.bwrap, self.ip = bwrap, ip

    async def start(self, folder, *, shared_pids, launcher=()):
        """Start the pod's first process. A `launcher` makes its user namespace, in place of bwrap."""
        self.folder = os.open(folder, os.O_RDONLY)  # The folder's real path is too long for a socket address.
        self.path = f"/proc/self/fd/{self.folder}/first"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.path)
            listener.listen(4096)
            self.init = await asyncio.create_subprocess_exec(
                *(*launcher, self.bwrap, "--die-with-parent"),
                *(() if launcher else ("--unshare-user", "--uid", "1", "--gid", "1")),
                *("--unshare-net", "--dev-bind", "/", "/"),
                # As process 1 it cannot be killed from inside the pod. A real pod has no such process.
                *(("--unshare-pid", "--as-pid-1", "--proc", "/proc") if shared_pids else ()),
                *(sys.executable, "-IS", Path(__file__).with_name("pod_init.py"), str(listener.fileno())),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env={},
            )
        self.root = psutil.Process(self.init.pid)

    async def stop(self):
        self.init.stdin.close()
        await self.init.wait()
        os.close(self.folder)
        self.path = ""  # The descriptor's number may be reused for another pod's folder.

    async def spawn(self, argv, stdin, stdout, stderr, *, is_container):
        pid, reader, writer = await self._request([argv, is_container], stdin, stdout, stderr)
        return Process(self._find(int(pid)), reader, writer)

    def members(self, scratch):
        """Return the processes that a cgroup would hold: all that share this container's /tmp."""
        found = []
        for process in process_tree(self.root):
            with suppress(OSError):
                found += [process] if scratch.samefile(f"/proc/{process.pid}/root/tmp") else []
        return found

    async def connect(self, port):
        """Connect to the pod's own address, so that an app that listens only on 127.0.0.1 is unreachable."""
        return (await self._request([self.ip, port]))[1:]

    async def _request(self, request, *descriptors):
        message, line = json.dumps(request).encode() + b"\n", socket.socket(socket.AF_UNIX)
        try:
            line.connect(self.path)
            sent = socket.send_fds(line, [message[:1]], descriptors) if descriptors else 0
        except OSError:
            line.close()
            raise
        reader, writer = await asyncio.open_unix_connection(sock=line)
        try:
            writer.write(message[sent:])
            if not (answer := await reader.readline()):
                raise ConnectionRefusedError
        except BaseException:
            writer.close()
            raise
        return answer, reader, writer

    def _find(self, inner_pid):
        """Return the process with that id in the pod's pid namespace, or None if it has exited."""
        for process in process_tree(self.root):
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if int(re.search(r"^NSpid:.*\s(\d+)$", status, re.M)[1]) == inner_pid:
                    return process
        return None


async def reader_of(descriptor):
    reader = asyncio.StreamReader()
    pipe = os.fdopen(descriptor, "rb", 0)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), pipe)
    return reader
