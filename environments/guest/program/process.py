"""One process that the guest has started. It runs and times out whether or not Kimo is connected."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from . import process_limit, procfs, spawning
from .accounts import UserAccount
from .clock import clock
from .output import OutputBuffer
from .server import start_thread
from .wire import CHUNK_BYTES, CallError, JsonObject

MAX_PIPE_BYTES = 2**20
READ_BYTES = 2**16
# How long a job's output may still come after its exit, as through `exec > >(tee log)`.
LATE_OUTPUT_S = 1

# The buffer for each descriptor from which a process's output is read.
Pipes = dict[int, OutputBuffer]


class ProcessSpec(NamedTuple):
    """The arguments that the calls `start` and `start_job` share. See `client.Command`."""

    id: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    limit: int
    timeout_s: float | None
    size: list[int] | None
    user: str = ""


class ManagedProcess:
    """A run's command, a terminal (which has a `size`), or a job (whose `job` is kept only for Kimo)."""

    def __init__(self, spec: ProcessSpec, job: JsonObject | None = None) -> None:
        self.id, self.argv, self.size, self.job = spec.id, spec.argv, spec.size, job
        keeps_last = bool(spec.size or job)
        self.outputs = [OutputBuffer(spec.limit, keeps_last=keeps_last) for _ in ("stdout", "stderr")]
        self.pid: int | None = None
        self.ending: JsonObject | None = None
        self._changed = threading.Condition()
        self._stdin_fd: int | None = None
        self._stdin_lock, self._write_lock = threading.Lock(), threading.Lock()
        self._write_error: CallError | None = None
        self._listeners: dict[object, list[int]] = {}

    def start(
        self,
        account: UserAccount,
        env: dict[str, str],
        cwd: str,
        stdin: bytes | None,
        timeout_s: float | None,
    ) -> None:
        """Spawn the process, and the threads that feed and supervise it. A failure is recorded in `ending`.

        `stdin` is its whole input. With None, or on a terminal with an empty `stdin`, the input stays open.
        """
        prior_ooms = procfs.count_oom_kills()
        try:
            with process_limit.original_soft_limit():
                child, pipes = self._spawn(account, env | {procfs.MARKER_VARIABLE: self.id}, cwd)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            filename = getattr(error, "filename", None) or self.argv[0]
            reason = getattr(error, "strerror", None) or error
            self._set_ending(cause="start_error", message=f"{filename}: {reason}")
            return
        self.pid = child.pid
        procfs.raise_oom_score(child.pid)
        try:
            exit_fd, exit_write_fd = os.pipe()
            start_thread(_close_on_exit, child, exit_write_fd)
            if stdin:
                start_thread(self._write_and_close_stdin, stdin)
            elif not (self.size or stdin is None):
                self._close_stdin()
            start_thread(self._supervise, child, pipes, exit_fd, timeout_s, prior_ooms)
        except (OSError, RuntimeError) as error:  # The pod has no descriptor or thread to spare.
            self.kill()
            self._set_ending(cause="start_error", message=str(error))
            self._close_stdin()
            _close_all(list(pipes))

    def read(self, offsets: list[int], wait_s: float, linger_s: float) -> tuple[JsonObject, bytes]:
        """Return a reply's header and data, with stdout and stderr from `offsets` on.

        Wait up to `wait_s` for any output, and then up to `linger_s` for a full chunk, so that a trickle does
        not cost a call for each line. The header has the `ending` only along with the last of the output.
        """

        def has_unread(amount: int) -> bool:
            """Return whether either stream has `amount` bytes past its offset, or the process has ended."""
            unread = (output.end - offset for output, offset in zip(self.outputs, offsets, strict=True))
            return self.ending is not None or max(unread) >= amount

        with self._changed:
            self._changed.wait_for(lambda: has_unread(1), wait_s)
            self._changed.wait_for(lambda: has_unread(CHUNK_BYTES), linger_s)
            chunks = [output.read(offset) for output, offset in zip(self.outputs, offsets, strict=True)]
            is_last = [start + len(data) for start, data in chunks] == [each.end for each in self.outputs]
            header = {
                "spans": [[start, len(data)] for start, data in chunks],
                "truncated": any(output.truncated for output in self.outputs),
                "ending": self.ending if is_last else None,
            }
        return header, b"".join(data for _, data in chunks)

    @contextmanager
    def add_listener(self) -> Iterator[list[int]]:
        """Yield the streams' end offsets. During the block, the process waits rather than overrun them."""
        with self._changed:
            offsets = self._listeners[key := object()] = [output.end for output in self.outputs]
        try:
            yield offsets
        finally:
            with self._changed:
                del self._listeners[key]
                self._changed.notify_all()

    def read_and_advance(self, offsets: list[int], wait_s: float) -> tuple[JsonObject, bytes]:
        """Return what `read` does, and move a listener's `offsets` past it, unblocking the process."""
        with self._changed:
            header, data = self.read(offsets, wait_s, 0.002)
            offsets[:] = map(sum, header["spans"])
            self._changed.notify_all()
        return header, data

    def write(self, data: bytes, timeout_s: float | None) -> None:
        """Write all of the data to stdin. Raises if that is closed, or after `timeout_s` if it is not 0.

        Once stdin has refused data, an empty write raises too, so that a retry cannot look like a success.
        """
        sent, began = 0, time.monotonic()
        with self._write_lock:
            while sent < len(data) and not self._write_error:
                if timeout_s and time.monotonic() - began > timeout_s:
                    raise CallError("conflict", f"The process took only {sent} bytes of its input in time.")
                try:
                    # Polled without the lock, so that a close need not wait. A closed descriptor ends it.
                    _poll([self._require_stdin()], 0.2, select.POLLOUT)
                    with self._stdin_lock, suppress(BlockingIOError):
                        sent += os.write(self._require_stdin(), data[sent : sent + CHUNK_BYTES])
                except BrokenPipeError:
                    self._write_error = CallError("conflict", "The process has ended, or closed its input.")
                except CallError as error:
                    self._write_error = error
            if self._write_error:
                raise self._write_error

    def wait_for_writes(self, timeout_s: float) -> bool:
        """Wait up to `timeout_s` for a write that is in progress, and return whether there is none now."""
        if is_free := self._write_lock.acquire(timeout=timeout_s):
            self._write_lock.release()
        return is_free

    def close_input(self) -> None:
        if self.size:
            raise CallError("invalid", "A terminal's input cannot be closed. Type Ctrl-D.")
        self._close_stdin()

    def resize(self, size: list[int]) -> None:
        """Set the terminal's columns and rows. Raises if the process has no terminal, or has ended."""
        if not self.size:
            raise CallError("invalid", "The process has no terminal.")
        with self._stdin_lock:
            _set_size(self._require_stdin(), size)
            self.size = size

    def signal(self, name: str) -> None:
        """Send the named signal to the terminal's foreground process group."""
        with self._stdin_lock:
            if (group := os.tcgetpgrp(self._require_stdin())) > 1:
                os.killpg(group, signal.Signals[name])

    def kill(self) -> None:
        """Kill the process and its descendants. Once it has ended, only a terminal's daemons are killed."""
        if self.size or not self.ending:
            procfs.kill_tree(None if self.ending else self.pid, self.id)

    def describe(self) -> JsonObject:
        identity = {"id": self.id, "pid": self.pid, "argv": self.argv, "size": self.size}
        return identity | {"output_bytes": self.outputs[0].end, "ending": self.ending, "job": self.job}

    def _require_stdin(self) -> int:
        """Return the descriptor of the process's stdin. Raises if it is closed, or the process has ended."""
        if self.ending:
            raise CallError("conflict", "The process has ended.")
        if self._stdin_fd is None:
            raise CallError("conflict", "The process's input is closed.")
        return self._stdin_fd

    def _spawn(
        self, account: UserAccount, env: dict[str, str], cwd: str
    ) -> tuple[subprocess.Popen[bytes], Pipes]:
        """Start the child on a pty or on pipes, and return it with the buffer for each output descriptor."""
        if self.size:
            master, slave = os.openpty()
            _set_size(master, self.size)
            guest_fds, child_fds = [master, os.dup(master)], [slave] * 3
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            guest_fds, child_fds = [stdin[1], stdout[0], stderr[0]], [stdin[0], stdout[1], stderr[1]]
        try:
            child = spawning.spawn(account, self.argv, env, cwd, child_fds, has_terminal=bool(self.size))
        except BaseException:
            _close_all(guest_fds)
            raise
        finally:
            _close_all(child_fds)
        for descriptor in guest_fds:
            os.set_blocking(descriptor, False)
        self._stdin_fd, *pipes = guest_fds
        return child, dict(zip(pipes, self.outputs, strict=False))

    def _supervise(
        self,
        child: subprocess.Popen[bytes],
        pipes: Pipes,
        exit_fd: int,
        timeout_s: float | None,
        prior_ooms: int,
    ) -> None:
        """Buffer the child's output, kill it after `timeout_s`, and record its `ending` when it exits.

        `exit_fd` becomes readable at the exit. Return only when any daemons have closed the pipes too.
        """
        cause, deadline = "", clock.now() + (timeout_s or float("inf"))
        while exit_fd not in (ready := _poll([exit_fd, *pipes], max(deadline - clock.now(), 0.01))):
            for descriptor in ready:
                self._read_pipe(descriptor, pipes, timeout_s=0.2)
            if clock.now() >= deadline:
                cause, deadline = "timeout", float("inf")
                self.kill()
        os.close(exit_fd)
        deadline = time.monotonic() + (LATE_OUTPUT_S if self.job else 0)
        while pipes and (remaining_s := deadline - time.monotonic()) > 0:
            for descriptor in _poll(list(pipes), remaining_s):
                self._read_pipe(descriptor, pipes)
        # A daemon may hold the pipes open for good, so the output ends with what is in them now.
        for descriptor in list(pipes):
            remaining = MAX_PIPE_BYTES
            while remaining > 0 and (size := self._read_pipe(descriptor, pipes)):
                remaining -= size
        exit_code = child.returncode if child.returncode >= 0 else 128 - child.returncode
        if not cause and exit_code and procfs.count_oom_kills() > prior_ooms:
            cause = "oom"
        self._set_ending(exit_code=exit_code, cause=cause)
        self._close_stdin()
        while pipes:  # Discard what daemons write: a closed pipe would kill them with SIGPIPE.
            for descriptor in _poll(list(pipes), 3600):
                self._read_pipe(descriptor, pipes)

    def _read_pipe(self, descriptor: int, pipes: Pipes, timeout_s: float | None = None) -> int:
        """Read once from a pipe into its buffer, and return the byte count. At EOF, close and remove it.

        First wait up to `timeout_s` for slow listeners. Once the process has ended, the data is discarded.
        """
        with self._changed:
            if not self._changed.wait_for(lambda: self.ending or self._listeners_have_room(), timeout_s):
                return 0
        try:
            data = os.read(descriptor, READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # A terminal reports its end with EIO.
            data = b""
        if not data:
            del pipes[descriptor]
            os.close(descriptor)
        elif not self.ending:
            with self._changed:
                pipes[descriptor].add(data)
                self._changed.notify_all()
        return len(data)

    def _listeners_have_room(self) -> bool:
        """Return whether one more read fits in the buffers without losing what a listener has not read."""
        return all(
            output.end - offset + READ_BYTES <= output.limit
            for offsets in self._listeners.values()
            for output, offset in zip(self.outputs, offsets, strict=True)
        )

    def _write_and_close_stdin(self, stdin: bytes) -> None:
        with suppress(OSError, CallError):  # The process need not read all of its input.
            self.write(stdin, None)
        self._close_stdin()

    def _close_stdin(self) -> None:
        with self._stdin_lock:
            if self._stdin_fd is not None:
                os.close(self._stdin_fd)
            self._stdin_fd = None

    def _set_ending(self, **ending: object) -> None:
        """Record how the process has ended, and wake the threads that wait for it."""
        with self._changed:
            self.ending = ending
            self._changed.notify_all()


def _poll(descriptors: list[int], wait_s: float, event: int = select.POLLIN) -> list[int]:
    """Return the descriptors that are ready for the event, waiting up to `wait_s` (an hour at most)."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, event)
    return [descriptor for descriptor, _ in poll.poll(min(wait_s, 3600) * 1000)]


def _set_size(terminal: int, size: list[int]) -> None:
    columns, rows = size
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def _close_on_exit(child: subprocess.Popen[bytes], descriptor: int) -> None:
    """Wait for the child to exit, and close a pipe's write end so that a poll on the other end wakes."""
    child.wait()
    os.close(descriptor)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in set(descriptors):
        os.close(descriptor)
