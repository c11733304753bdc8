"""One command or terminal, with its output. It runs and is timed whether or not anyone is attached."""

import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from . import headroom, trees
from .clock import clock
from .output import Output
from .wire import PIECE_BYTES, Head, Refusal

SHELL = "/bin/sh"  # Whatever a caller has made of $PATH.
MAX_PIPE_BYTES = 2**20
READ_BYTES = 2**16
# How long a job's output may still come after its exit, as through `exec > >(tee log)`.
LATE_OUTPUT_S = 1


class Process:
    def __init__(
        self, id: str, argv: list[str], limit: int, size: list[int] | None, job: Head | None = None
    ) -> None:
        """`job` is what Kimo wants to be told again of a process that it has no record of."""
        self.id, self.argv, self.size, self.job = id, argv, size, job
        self.outputs = [Output(limit, keeps_last=bool(size or job)) for _ in ("stdout", "stderr")]
        self.pid: int | None = None
        self.ending: Head | None = None
        self._news = threading.Condition()
        self._input: int | None = None
        self._input_lock, self._writing = threading.Lock(), threading.Lock()
        self._timed_out = False
        self._listeners: dict[object, list[int]] = {}

    def start(self, env: dict[str, str], cwd: str, stdin: bytes | None, timeout_s: float | None) -> None:
        """With None for `stdin`, its input stays open."""
        oom_kills = trees.oom_kills()
        try:
            with headroom.withheld():
                child, readable = self._spawn(env | {trees.MARK: self.id}, cwd)
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            culprit = getattr(error, "filename", None) or self.argv[0]
            self._end(cause="start_error", message=f"{culprit}: {getattr(error, 'strerror', None) or error}")
            return
        self.pid = child.pid
        trees.offer_to_oom_killer(child.pid)
        try:
            exited, tell_exit = os.pipe()
            _in_background(lambda: _close_after(child, tell_exit))
            if stdin:
                _in_background(lambda: self._feed(stdin))
            elif not (self.size or stdin is None):
                self._close_input()
            _in_background(lambda: self._attend(child, readable, exited, timeout_s, oom_kills))
        except (OSError, RuntimeError) as error:  # The pod has no descriptor or thread to spare.
            self.kill()
            self._end(cause="start_error", message=str(error))
            self._close_input()
            _close(list(readable))

    def read(self, offsets: list[int], wait_s: float, linger_s: float) -> tuple[Head, bytes]:
        """Wait for news, and then linger for more, so that a trickle does not cost a call for each line."""

        def has(amount: int) -> bool:
            unread = (output.end - offset for output, offset in zip(self.outputs, offsets, strict=True))
            return self.ending is not None or max(unread) >= amount

        with self._news:
            self._news.wait_for(lambda: has(1), wait_s)
            self._news.wait_for(lambda: has(PIECE_BYTES), linger_s)
            pieces = [output.read(offset) for output, offset in zip(self.outputs, offsets, strict=True)]
            is_all = [start + len(data) for start, data in pieces] == [each.end for each in self.outputs]
            head = {
                "spans": [[start, len(data)] for start, data in pieces],
                "truncated": any(output.truncated for output in self.outputs),
                "ending": self.ending if is_all else None,
            }
        return head, b"".join(data for _, data in pieces)

    @contextmanager
    def listened_to(self) -> Iterator[list[int]]:
        """Gives offsets for `read_on`. Until the caller leaves, the process cannot outrun them."""
        with self._news:
            offsets = self._listeners[key := object()] = [output.end for output in self.outputs]
        try:
            yield offsets
        finally:
            with self._news:
                del self._listeners[key]
                self._news.notify_all()

    def read_on(self, offsets: list[int], wait_s: float) -> tuple[Head, bytes]:
        with self._news:
            head, data = self.read(offsets, wait_s, 0.002)
            offsets[:] = map(sum, head["spans"])
            self._news.notify_all()
        return head, data

    def write(self, data: bytes, patience_s: float | None) -> None:
        sent, began = 0, time.monotonic()
        with self._writing:
            while sent < len(data):
                if patience_s and time.monotonic() - began > patience_s:
                    raise Refusal("conflict", f"It is not reading its input, and took only {sent} bytes.")
                # With no lock, so that a close need not wait. A descriptor that has gone only ends the wait.
                _ready([self._open_input()], 0.2, select.POLLOUT)
                try:
                    with self._input_lock, suppress(BlockingIOError):
                        sent += os.write(self._open_input(), data[sent : sent + PIECE_BYTES])
                except BrokenPipeError:
                    raise Refusal("conflict", "It has ended, or closed its input.") from None

    def close_input(self) -> None:
        if self.size:
            raise Refusal("invalid", "A terminal's input cannot be closed. Type Ctrl-D.")
        self._close_input()

    def resize(self, size: list[int]) -> None:
        if not self.size:
            raise Refusal("invalid", "It has no terminal.")
        with self._input_lock:
            _set_size(self._open_input(), size)
            self.size = size

    def signal(self, name: str) -> None:
        """To the job in a terminal's foreground, as a key would."""
        with self._input_lock:
            if (group := os.tcgetpgrp(self._open_input())) > 1:
                os.killpg(group, signal.Signals[name])

    def kill(self) -> None:
        """The daemons of a run that has ended are left alone."""
        if self.size or not self.ending:
            trees.kill_tree(None if self.ending else self.pid, self.id)

    def describe(self) -> Head:
        known = {"id": self.id, "pid": self.pid, "argv": self.argv, "size": self.size}
        return known | {"output_bytes": self.outputs[0].end, "ending": self.ending, "job": self.job}

    def _open_input(self) -> int:
        if self._input is None or self.ending:
            raise Refusal("conflict", "It has ended." if self.ending else "Its input is closed.")
        return self._input

    def _spawn(self, env: dict[str, str], cwd: str) -> tuple[subprocess.Popen[bytes], dict[int, Output]]:
        if self.size:
            master, slave = os.openpty()
            _set_size(master, self.size)
            ours, theirs = [master, os.dup(master)], [slave] * 3
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            ours, theirs = [stdin[1], stdout[0], stderr[0]], [stdin[0], stdout[1], stderr[1]]
        try:
            child = subprocess.Popen(
                self.argv,
                executable=SHELL if self.argv[0] == "sh" and os.path.exists(SHELL) else None,
                stdin=theirs[0],
                stdout=theirs[1],
                stderr=theirs[2],
                env=env,
                cwd=cwd,
                start_new_session=True,
                preexec_fn=_take_terminal if self.size else None,
            )
        except BaseException:
            _close(ours)
            raise
        finally:
            _close(theirs)
        for descriptor in ours:
            os.set_blocking(descriptor, False)
        self._input, *readable = ours
        return child, dict(zip(readable, self.outputs, strict=False))

    def _attend(
        self,
        child: subprocess.Popen[bytes],
        readable: dict[int, Output],
        exited: int,
        timeout_s: float | None,
        oom_kills: int,
    ) -> None:
        deadline = clock.now() + (timeout_s or float("inf"))
        while exited not in (ready := _ready([exited, *readable], max(deadline - clock.now(), 0.01))):
            for descriptor in ready:
                self._take(descriptor, readable, patience_s=0.2)
            if clock.now() >= deadline:
                self._timed_out, deadline = True, float("inf")
                self.kill()
        os.close(exited)
        deadline = time.monotonic() + (LATE_OUTPUT_S if self.job else 0)
        while readable and (left_s := deadline - time.monotonic()) > 0:
            for descriptor in _ready(list(readable), left_s):
                self._take(descriptor, readable)
        # A daemon may hold the pipes open for good, so the output ends with what is in them now.
        for descriptor in list(readable):
            left = MAX_PIPE_BYTES
            while left > 0 and (taken := self._take(descriptor, readable)):
                left -= taken
        code = child.returncode if child.returncode >= 0 else 128 - child.returncode
        is_oom = code and trees.oom_kills() > oom_kills
        self._end(exit_code=code, cause="timeout" if self._timed_out else "oom" if is_oom else "")
        self._close_input()
        while readable:  # With nobody reading, a daemon's next line would be its last.
            for descriptor in _ready(list(readable), 3600):
                self._take(descriptor, readable)

    def _take(self, descriptor: int, readable: dict[int, Output], patience_s: float | None = None) -> int:
        with self._news:
            if not self._news.wait_for(lambda: self.ending or self._has_room(), patience_s):
                return 0
        try:
            data = os.read(descriptor, READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # This is how a terminal ends.
            data = b""
        if not data:
            del readable[descriptor]
            os.close(descriptor)
        elif not self.ending:
            with self._news:
                readable[descriptor].add(data)
                self._news.notify_all()
        return len(data)

    def _has_room(self) -> bool:
        return all(
            output.end - offset + READ_BYTES <= output.limit
            for offsets in self._listeners.values()
            for output, offset in zip(self.outputs, offsets, strict=True)
        )

    def _feed(self, stdin: bytes) -> None:
        with suppress(OSError, Refusal):  # It need not read all of it.
            self.write(stdin, None)
        self._close_input()

    def _close_input(self) -> None:
        with self._input_lock:
            _close([] if self._input is None else [self._input])
            self._input = None

    def _end(self, **ending: object) -> None:
        with self._news:
            self.ending = ending
            self._news.notify_all()


def _ready(descriptors: list[int], wait_s: float, event: int = select.POLLIN) -> list[int]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, event)
    return [descriptor for descriptor, _ in poll.poll(min(wait_s, 3600) * 1000)]


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _set_size(terminal: int, size: list[int]) -> None:
    columns, rows = size
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def _close_after(child: subprocess.Popen[bytes], descriptor: int) -> None:
    child.wait()
    os.close(descriptor)


def _close(descriptors: list[int]) -> None:
    for descriptor in set(descriptors):
        os.close(descriptor)


def _in_background(work: Callable[[], object]) -> None:
    threading.Thread(target=work, daemon=True).start()
