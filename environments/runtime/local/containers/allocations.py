"""Decides the pods' calls of fallocate, which could otherwise fill the disk between two measurements.

The node gives itself a seccomp filter that all of its descendants inherit, and the kernel holds each call
until the node has answered it. See seccomp_unotify(2).
"""

import asyncio
import errno
import fcntl
import logging
import select
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from environments.runtime.local.containers import syscalls
from kimo.core.storage.disk import Disk

# Allocating is made as slow as writing, so that the disk monitors see it in time.
BYTES_PER_S = 2**30
# This much is granted from the reserve too, as a write would be. The call may also be for /dev/shm.
SMALL_BYTES = 16 * 2**20
MAX_WAITING_CALLS = 4096
# The number of fallocate for each AUDIT_ARCH: x86-64, i386, AArch64 and Arm.
CALL_NUMBERS = {0xC000003E: 285, 0x40000003: 324, 0xC00000B7: 47, 0x40000028: 352}
IS_64_BIT, PUNCH_HOLE = 0x80000000, 0x2
RECEIVE, SEND, CONTINUE = 0xC0502100, 0xC0182101, 1
NOTIFICATION, RESPONSE = struct.Struct("QI8xI8x6Q"), struct.Struct("QqiI")

log = logging.getLogger(__name__)


class Call(NamedTuple):
    id: int
    size_bytes: int


class Allocations:
    """Grants or refuses each call of fallocate, with a queue for each pod."""

    def __init__(self, disk: Disk) -> None:
        """Install the filter in this process, which must have no threads yet."""
        self._disk, self._queues = disk, dict[int, asyncio.Queue[Call]]()
        self._listener: int | None = None
        try:
            self._listener = syscalls.listen_to_calls(_filter())
        except OSError as error:  # A process can have one listener, and may have inherited it.
            log.warning("Pods cannot use fallocate, since the node gets no seccomp listener: %s", error)

    @property
    def is_listening(self) -> bool:
        return self._listener is not None

    def start(self) -> None:
        """Begin to answer calls, on the running event loop."""
        if self._listener is not None:
            asyncio.get_running_loop().add_reader(self._listener, self._receive, self._listener)

    @contextmanager
    def granted_to(self, pid: int, limit_bytes: int) -> Iterator[None]:
        """Let all that share the process's network namespace allocate up to the limit in each call."""
        queue = self._queues[namespace := _network_of(pid)] = asyncio.Queue(MAX_WAITING_CALLS)
        answering = asyncio.create_task(self._answer_in_turn(queue, limit_bytes))
        try:
            yield
        finally:
            answering.cancel()
            if self._queues.get(namespace) is queue:  # The kernel reuses the number once the pod is gone.
                del self._queues[namespace]

    def _receive(self, listener: int) -> None:
        """Put the next call into its pod's queue, or refuse it."""
        (waiting := select.poll()).register(listener, select.POLLIN)
        if not waiting.poll(0):  # A signal has withdrawn the call, and to receive would block.
            return
        try:
            notification = fcntl.ioctl(listener, RECEIVE, bytes(NOTIFICATION.size))
        except FileNotFoundError:
            return
        id, pid, architecture, _, mode, _, size, low, high = NOTIFICATION.unpack(notification)
        size = size if architecture & IS_64_BIT else (high % 2**32) << 32 | low % 2**32
        try:
            self._queues[_network_of(pid)].put_nowait(Call(id, 0 if mode & PUNCH_HOLE else size))
        except (OSError, KeyError, asyncio.QueueFull):
            self._respond(id, errno.EOPNOTSUPP)

    async def _answer_in_turn(self, queue: asyncio.Queue[Call], limit_bytes: int) -> None:
        while True:
            call = await queue.get()
            room = max(self._disk.bytes_above_reserve(), SMALL_BYTES)
            if call.size_bytes > min(room, limit_bytes):
                self._respond(call.id, errno.ENOSPC)
            elif self._respond(call.id):
                # On a busy machine a granted call runs late, so the last of the room is given out slowly.
                await asyncio.sleep(call.size_bytes / min(BYTES_PER_S, room))

    def _respond(self, id: int, error: int = 0) -> bool:
        """Make a call fail with the error, or with none go ahead. Returns whether it was still waiting."""
        assert self._listener is not None
        with suppress(FileNotFoundError):
            fcntl.ioctl(self._listener, SEND, RESPONSE.pack(id, 0, -error, 0 if error else CONTINUE))
            return True
        return False


def _network_of(pid: int) -> int:
    return Path(f"/proc/{pid}/ns/net").stat().st_ino


def _filter() -> bytes:
    """Return a BPF program that reports fallocate to the listener, and allows every other call."""
    load, skip_unless_equal, finish = 0x20, 0x15, 0x06
    number_offset, architecture_offset, notify, allow = 0, 4, 0x7FC00000, 0x7FFF0000
    steps = []
    for architecture, number in CALL_NUMBERS.items():
        steps += [(load, 0, architecture_offset), (skip_unless_equal, 3, architecture)]
        steps += [(load, 0, number_offset), (skip_unless_equal, 1, number), (finish, 0, notify)]
    steps.append((finish, 0, allow))
    return b"".join(struct.pack("HBBI", code, 0, skipped, value) for code, skipped, value in steps)
