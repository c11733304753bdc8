"""The entry point of one local pod's egress filter.

It is a process of its own, so that nothing that a pod sends is parsed in the node, or can hold the node up.
Each line of its input is a FilterPolicy. Each line of its output is a list of refusals, or null for a policy
that is now in force. It exits when its input closes. `filter_process.py` is the other side.
"""

import asyncio
import socket
import sys
from contextlib import closing, suppress

import msgspec

from environments.runtime.egress_filter.policy import FilterPolicy
from environments.runtime.egress_filter.server import EgressFilter
from environments.runtime.egress_filter.upstream import Outside
from environments.runtime.local.containers.helper.router import MAX_DATAGRAM_BYTES, SENDER_BYTES

THE_POD = ""
REPORT_S = 0.5
MAX_LINE_BYTES = 2**20


def main() -> None:
    """Serve the pod. The arguments are the filter's address in the pod, and two sockets' descriptors."""
    address, listener, datagrams = sys.argv[1:]
    asyncio.run(_serve(address, socket.socket(fileno=int(listener)), socket.socket(fileno=int(datagrams))))


async def _serve(address: str, listener: socket.socket, datagrams: socket.socket) -> None:
    loop, egress_filter, tasks = (
        asyncio.get_running_loop(),
        EgressFilter(Outside()),
        set[asyncio.Task[None]](),
    )

    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            port = int.from_bytes(await reader.readexactly(2))
            await egress_filter.serve(THE_POD, port, (reader, writer), address)

    async def answer(data: bytes) -> None:
        if response := await egress_filter.answer(THE_POD, data[SENDER_BYTES:], address):
            with suppress(OSError):
                datagrams.send(data[:SENDER_BYTES] + response)

    def receive() -> None:
        with suppress(BlockingIOError):
            task = asyncio.create_task(answer(datagrams.recv(SENDER_BYTES + MAX_DATAGRAM_BYTES)))
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    def report() -> None:
        if refusals := egress_filter.refusals.take():
            _send(refusals)

    async def report_often() -> None:
        while True:
            await asyncio.sleep(REPORT_S)
            report()

    datagrams.setblocking(False)
    loop.add_reader(datagrams, receive)
    await asyncio.start_unix_server(serve_connection, sock=listener, backlog=1024)
    tasks.add(asyncio.create_task(report_often()))
    policies = asyncio.StreamReader(MAX_LINE_BYTES)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(policies), sys.stdin)
    while line := await policies.readline():
        egress_filter.set_policy(THE_POD, msgspec.json.decode(line, type=FilterPolicy))
        _send(None)
    egress_filter.set_policy(THE_POD, None)
    report()


def _send(message: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()
