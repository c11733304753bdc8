"""Limits the pods' fallocate calls, which could otherwise fill the disk between two measurements.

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
# This much is granted even from the disk's reserve, as a write would be. The call may be for /dev/shm.
MIN_GRANT_BYTES = 16 * 2**20
MAX_WAITING_CALLS = 4096
# The number of fallocate for each AUDIT_ARCH: x86-64, i386, AArch64 and Arm.
FALLOCATE_NUMBERS = {0xC000003E: 285, 0x40000003: 324, 0xC00000B7: 47, 0x40000028: 352}
IS_64_BIT, PUNCH_HOLE = 0x80000000, 0x2
RECEIVE, SEND, CONTINUE = 0xC0502100, 0xC0182101, 1
NOTIFICATION, RESPONSE = struct.Struct("QI8xI8x6Q"), struct.Struct("QqiI")

log = logging.getLogger(__name__)


class FallocateCall(NamedTuple):
    id: int
    size_bytes: int


class FallocateLimiter:
    """Grants or denies each fallocate call, with a queue for each pod."""

    def __init__(self, disk: Disk) -> None:
        """Install the filter in this process, which must have no threads yet."""
        self._disk, self._queues = disk, dict[int, asyncio.Queue[FallocateCall]]()
        self._listener: int | None = None
        try:
            self._listener = syscalls.add_seccomp_listener(_build_filter())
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
    def allow_pod(self, pid: int, limit_bytes: int) -> Iterator[None]:
        """During the block, let the network namespace of `pid` fallocate up to `limit_bytes` a call."""
        queue = self._queues[namespace := _network_namespace_id(pid)] = asyncio.Queue(MAX_WAITING_CALLS)
        task = asyncio.create_task(self._answer_calls(queue, limit_bytes))
        try:
            yield
        finally:
            task.cancel()
            if self._queues.get(namespace) is queue:  # The kernel reuses the number once the pod is gone.
                del self._queues[namespace]

    def _receive(self, listener: int) -> None:
        """Put the next pending call into its pod's queue, or fail it if there is none or that is full."""
        (poller := select.poll()).register(listener, select.POLLIN)
        if not poller.poll(0):  # A signal has withdrawn the call, and to receive would block.
            return
        try:
            notification = fcntl.ioctl(listener, RECEIVE, bytes(NOTIFICATION.size))
        except FileNotFoundError:
            return
        id, pid, architecture, _, mode, _, size, low, high = NOTIFICATION.unpack(notification)
        size = size if architecture & IS_64_BIT else (high % 2**32) << 32 | low % 2**32
        call = FallocateCall(id, 0 if mode & PUNCH_HOLE else size)
        try:
            self._queues[_network_namespace_id(pid)].put_nowait(call)
        except (OSError, KeyError, asyncio.QueueFull):
            self._respond(id, errno.EOPNOTSUPP)

    async def _answer_calls(self, queue: asyncio.Queue[FallocateCall], limit_bytes: int) -> None:
        """Answer a pod's calls at a limited rate. A call over the limit or the free space gets ENOSPC."""
        while True:
            call = await queue.get()
            free_bytes = max(self._disk.bytes_above_reserve(), MIN_GRANT_BYTES)
            if call.size_bytes > min(free_bytes, limit_bytes):
                self._respond(call.id, errno.ENOSPC)
            elif self._respond(call.id):
                # On a busy machine a granted call runs late, so the last free space is given out slowly.
                await asyncio.sleep(call.size_bytes / min(BYTES_PER_S, free_bytes))

    def _respond(self, id: int, error: int = 0) -> bool:
        """Fail a call with that errno, or let it proceed if it is 0. Returns whether it was still waiting."""
        assert self._listener is not None
        with suppress(FileNotFoundError):
            fcntl.ioctl(self._listener, SEND, RESPONSE.pack(id, 0, -error, 0 if error else CONTINUE))
            return True
        return False


def _network_namespace_id(pid: int) -> int:
    return Path(f"/proc/{pid}/ns/net").stat().st_ino


def _build_filter() -> bytes:
    """Return a BPF program that reports fallocate to the listener, and allows every other call."""
    load, skip_unless_equal, finish = 0x20, 0x15, 0x06
    number_offset, architecture_offset, notify, allow = 0, 4, 0x7FC00000, 0x7FFF0000
    program = []
    for architecture, number in FALLOCATE_NUMBERS.items():
        program += [(load, 0, architecture_offset), (skip_unless_equal, 3, architecture)]
        program += [(load, 0, number_offset), (skip_unless_equal, 1, number), (finish, 0, notify)]
    program.append((finish, 0, allow))
    return b"".join(struct.pack("HBBI", code, 0, skipped, value) for code, skipped, value in program)
