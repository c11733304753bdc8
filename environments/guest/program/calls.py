"""What Kimo can ask of a guest. Each public method is one call, and any may be repeated or come late."""

import os
import threading
import time
from collections import deque

from . import files, folders, trees, tunnels, watches
from .capture import Sender
from .clock import clock
from .link import Link
from .process import Process
from .wire import LISTENER_SILENCE_S, Head, Refusal

MAX_TERMINALS = 16
MAX_JOBS = 256
REMEMBERED = 10_000
# If Kimo stops reading a capture, the pod is thawed after this long.
CAPTURE_SILENCE_S = 20
KEEPALIVE_S = 10


class Calls:
    get_file = staticmethod(files.get)
    put_file = staticmethod(files.put)
    put_link = staticmethod(files.put_link)
    delete_file = staticmethod(files.delete)
    inspect = staticmethod(folders.inspect)
    walk = staticmethod(folders.walk)
    move = staticmethod(folders.move)
    make_folder = staticmethod(folders.make)
    watch = staticmethod(watches.begin)
    changes = staticmethod(watches.changes)
    unwatch = staticmethod(watches.end)

    def __init__(self, *, whole_pod: bool) -> None:
        self._boot = os.urandom(8).hex()
        self._whole_pod = whole_pod
        self._environment = _with_installed_programs(trees.first_environment())
        self._lock = threading.Lock()
        self._processes: dict[str, Process] = {}
        self._discarded: deque[str] = deque(maxlen=REMEMBERED)
        self._keys: deque[str] = deque(maxlen=REMEMBERED)
        self._turn, self._frozen, self._stopped = 0, False, list[int]()
        self._is_capturing = False

    def hello(self, link: Link) -> None:
        link.send({"boot": self._boot})

    def start(
        self,
        link: Link,
        data: bytes | None = b"",
        *,
        boot: str,
        id: str,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        timeout_s: float | None,
        limit: int,
        size: list[int] | None,
        linger_s: float,
    ) -> None:
        """At most once for each id. Another guest may have had it, so the caller names the one it means.

        `data` is its whole input. If the request has null for that, its input stays open.
        """
        if boot != self._boot:
            raise Refusal("unknown_process", "The guest has been started again.")
        with self._lock:
            if id not in self._processes and id not in self._discarded:
                process, home = Process(id, argv, limit, size), self._environment.get("WORKSPACE", "/")
                self._admit(process)
                process.start(self._environment | env, os.path.join(home, cwd), data, timeout_s)
        self.read(link, id, [0, 0], 0, linger_s)

    def start_job(
        self,
        link: Link,
        *,
        id: str,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        timeout_s: float | None,
        limit: int,
        size: list[int] | None,
        job: Head,
        has_input: bool,
    ) -> None:
        """Start it, and go on as `listen` does. A job is known by its pid, for as long as it runs."""
        process, base = Process(id, argv, limit, size, job), dict(self._environment)
        base["PWD"] = os.fsdecode(files.absolute(os.fsencode(cwd)))
        if base.get("HOME") == base.get("WORKSPACE"):
            base["HOME"] = os.fsdecode(files.home())
        with process.listened_to() as offsets:
            with self._lock:
                self._admit(process)
                process.start(base | env, base["PWD"], None if has_input else b"", timeout_s)
            _relay(link, process, offsets)

    def listen(self, link: Link, id: int) -> None:
        """Describe it, and then send all that it writes from now on, until it ends."""
        with (process := self._find(id)).listened_to() as offsets:
            _relay(link, process, offsets)

    def read(self, link: Link, id: str, offsets: list[int], wait_s: float, linger_s: float) -> None:
        link.send(*self._find(id).read(offsets, wait_s, linger_s))

    def write(self, link: Link, id: str | int, once: str, wait_s: float, data: bytes = b"") -> None:
        process = self._find(id)
        if self._is_first(once):
            process.write(data, wait_s)
        link.send(process.describe())

    def close_input(self, link: Link, id: str | int) -> None:
        self._find(id).close_input()
        link.send({})

    def kill(self, link: Link, id: int) -> None:
        (process := self._find(id)).kill()
        with self._lock:
            self._processes.pop(process.id, None)
        link.send({})

    def resize(self, link: Link, id: str | int, size: list[int]) -> None:
        self._find(id).resize(size)
        self.describe(link, id)

    def signal(self, link: Link, id: str, name: str, once: str) -> None:
        if self._is_first(once):
            self._find(id).signal(name)
        self.describe(link, id)

    def describe(self, link: Link, id: str | int) -> None:
        link.send(self._find(id).describe())

    def processes(self, link: Link) -> None:
        described = [process.describe() for process in list(self._processes.values())]
        link.send_list("processes", described, per_frame=1)  # A command can be long.

    def cpu_seconds(self, link: Link) -> None:
        link.send({"seconds": trees.cpu_seconds()})

    def tunnel(self, link: Link, port: int) -> None:
        tunnels.join(link, port, whole_pod=self._whole_pod)

    def discard(self, link: Link, id: str) -> None:
        """Kill it if it runs, forget it, and never start it."""
        with self._lock:
            if process := self._processes.pop(id, None):
                process.kill()
            self._discarded.append(id)
        link.send({})

    def freeze(self, link: Link, turn: int, frozen: bool) -> None:
        """Turns rise with each pause and each resume, so that a late call cannot undo a later one."""
        with self._lock:
            if turn >= self._turn:
                self._turn, self._frozen = turn, frozen
                clock.set_stopped(frozen)
                self._stop_or_continue()
        link.send({})

    def capture(self, link: Link) -> None:
        """Send the workspace with every process stopped. However this call ends, they go on."""
        link.wait_at_most(CAPTURE_SILENCE_S)
        with files.stillness:
            began = time.monotonic()
            try:
                self._set_capturing(True)
                Sender(link).send_tree(os.path.realpath(os.environb[b"WORKSPACE"]))
            finally:
                self._set_capturing(False)
        link.send({"is_last": True, "frozen_ms": round((time.monotonic() - began) * 1000)})

    def _set_capturing(self, is_capturing: bool) -> None:
        with self._lock:
            self._is_capturing = is_capturing
            self._stop_or_continue()

    def _stop_or_continue(self) -> None:
        if self._frozen or self._is_capturing:
            self._stopped += trees.stop_all(whole_pod=self._whole_pod)
        else:
            trees.continue_all(self._stopped)
            self._stopped.clear()

    def _is_first(self, key: str) -> bool:
        """For a call that is not safe to repeat. One with no key always is."""
        with self._lock:
            if is_first := not key or key not in self._keys:
                self._keys.extend([key] if key else [])
            return is_first

    def _find(self, id: str | int) -> Process:
        """By its id, or a job by its pid."""
        for process in list(self._processes.values()):
            if process.id == id or (process.job and process.pid == id and not process.ending):
                return process
        raise Refusal("unknown_process", "There is no such process.")

    def _admit(self, process: Process) -> None:
        if self._frozen or self._is_capturing:
            raise Refusal("busy", "The pod is frozen.")
        for ended in [each for each in self._processes.values() if each.job and each.ending]:
            del self._processes[ended.id]
        if process.size:
            self._make_room_for_terminal()
        if process.job and sum(bool(each.job) for each in self._processes.values()) >= MAX_JOBS:
            raise Refusal("invalid", f"There can be {MAX_JOBS} commands running at once. Kill one first.")
        self._processes[process.id] = process

    def _make_room_for_terminal(self) -> None:
        terminals = [process for process in self._processes.values() if process.size]
        if len(terminals) >= MAX_TERMINALS:
            if not (ended := next((each for each in terminals if each.ending), None)):
                raise Refusal("invalid", f"There can be {MAX_TERMINALS} terminals at once. Delete one first.")
            del self._processes[ended.id]


def _with_installed_programs(env: dict[str, str]) -> dict[str, str]:
    """Return the variables with the folder on PATH into which pip and npm put programs in the workspace."""
    folder, path = f"{env.get('WORKSPACE')}/.local/bin", env.get("PATH", os.defpath)
    return env if "WORKSPACE" not in env or folder in path.split(":") else env | {"PATH": f"{folder}:{path}"}


def _relay(link: Link, process: Process, offsets: list[int]) -> None:
    link.wait_at_most(LISTENER_SILENCE_S)
    link.send(process.describe())
    head: Head = {"ending": None}
    while not head["ending"]:
        head, data = process.read_on(offsets, KEEPALIVE_S)
        link.send(head, data)
