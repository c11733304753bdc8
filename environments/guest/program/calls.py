"""The calls that a guest serves in a workload's pod. Any call may be repeated, or may arrive late."""

import os
import threading
from collections import deque
from typing import Any

from . import accounts, files, folders, procfs, sizes, tunnels, watches
from .capture import send_workspace
from .channel import Channel
from .clock import clock
from .process import ManagedProcess, ProcessSpec
from .volume_files import VolumeCalls, within_size
from .wire import LISTENER_TIMEOUT_S, CallError, JsonObject

MAX_TERMINALS = 16
MAX_JOBS = 256
MAX_REMEMBERED_IDS = 10_000
# If Kimo stops reading a capture, the pod is thawed after this long.
CAPTURE_TIMEOUT_S = 20
KEEPALIVE_S = 10


class GuestCalls(VolumeCalls):
    """Each public method is one call. Their names and parameter names are part of the protocol.

    The guest may be root, so a call that follows a path of the workload's must act as a user.
    """

    get_file = staticmethod(accounts.for_any_user(files.get_file))
    put_file = staticmethod(within_size(accounts.for_any_user(files.put_file)))
    put_link = staticmethod(within_size(accounts.for_any_user(files.put_link)))
    delete_file = staticmethod(accounts.for_any_user(files.delete_file))
    inspect = staticmethod(accounts.for_any_user(folders.inspect))
    walk = staticmethod(accounts.for_any_user(folders.walk))
    measure = staticmethod(sizes.measure)
    move = staticmethod(accounts.for_any_user(folders.move))
    make_folder = staticmethod(accounts.for_any_user(folders.make_folder))
    watch = staticmethod(accounts.for_any_user(watches.start_watch))
    changes = staticmethod(watches.send_changes)
    unwatch = staticmethod(watches.stop_watch)

    def __init__(self, *, whole_pod: bool, trusts_workspace: bool = True) -> None:
        """Pick a new boot id. `whole_pod` says that every visible process belongs to this pod.

        Without `trusts_workspace`, strangers may have written the workspace's programs and dotfiles.
        """
        self._boot_id = os.urandom(8).hex()
        self._whole_pod = whole_pod
        adapt = _with_local_bin if trusts_workspace else _with_safe_home
        self._environment = adapt(procfs.initial_environment())
        self._environment.pop(accounts.DEFAULT_USER_VARIABLE, None)
        self._lock = threading.Lock()
        self._processes: dict[str, ManagedProcess] = {}
        self._discarded: deque[str] = deque(maxlen=MAX_REMEMBERED_IDS)
        self._used_keys: deque[str] = deque(maxlen=MAX_REMEMBERED_IDS)
        self._stopped_pids: list[int] = []
        self._pause_serial, self._is_paused, self._is_capturing = 0, False, False

    def hello(self, channel: Channel) -> None:
        channel.send({"boot": self._boot_id})

    def start(
        self, channel: Channel, boot: str, linger_s: float, data: bytes | None = b"", **spec: Any
    ) -> None:
        """Start a command unless its id was started or discarded before, and send its first output.

        `data` is its whole input, and None leaves stdin open. Raises unless `boot` is this guest's boot id,
        since an earlier guest may already have run the command.
        """
        command = ProcessSpec(**spec)
        if boot != self._boot_id:
            raise CallError("unknown_process", "The guest has been restarted.")
        account = accounts.find(command.user)
        env = accounts.adapt_environment(self._environment, account) | command.env
        with self._lock:
            if command.id not in self._processes and command.id not in self._discarded:
                process = ManagedProcess(command)
                self._register(process)
                cwd = os.path.join(self._environment.get("WORKSPACE", "/"), command.cwd)
                process.start(account, env, cwd, data, command.timeout_s)
        self.read(channel, command.id, [0, 0], 0, linger_s)

    def start_job(self, channel: Channel, job: JsonObject, has_input: bool, **spec: Any) -> None:
        """Start a job, which is a process that Kimo has no row for, and stream its output until it ends."""
        command = ProcessSpec(**spec)
        process, account = ManagedProcess(command, job), accounts.find(command.user)
        env = dict(accounts.adapt_environment(self._environment, account))
        with accounts.acting_as(account):
            env["PWD"] = os.fsdecode(files.expand_path(os.fsencode(command.cwd)))
            if env.get("HOME") == env.get("WORKSPACE"):
                env["HOME"] = os.fsdecode(files.home_folder())
        if account.name and not (command.cwd or os.path.isdir(env["PWD"])):  # Such as nobody's home.
            env["PWD"] = "/"
        with process.add_listener() as offsets:
            with self._lock:
                self._register(process)
                stdin = None if has_input else b""
                process.start(account, env | command.env, env["PWD"], stdin, command.timeout_s)
            _stream_output(channel, process, offsets)

    def listen(self, channel: Channel, id: int) -> None:
        """Send the description of the job with that pid, and stream its further output until it ends."""
        with (process := self._find_process(id)).add_listener() as offsets:
            _stream_output(channel, process, offsets)

    def read(self, channel: Channel, id: str, offsets: list[int], wait_s: float, linger_s: float) -> None:
        """Send the process's output from `offsets` on, waiting up to `wait_s` and `linger_s` for it."""
        channel.send(*self._find_process(id).read(offsets, wait_s, linger_s))

    def write(self, channel: Channel, id: str | int, once: str, wait_s: float, data: bytes = b"") -> None:
        """Write to the process's stdin, unless the idempotency key `once` was used, and describe it."""
        process = self._find_process(id)
        # An empty write waits for the earlier ones. Each retry would otherwise leave a thread waiting.
        while not data and not process.wait_for_writes(timeout_s=1):
            channel.check_connected()
        if self._claim_key(once):
            process.write(data, wait_s)
        channel.send(process.describe())

    def close_input(self, channel: Channel, id: str | int) -> None:
        self._find_process(id).close_input()
        channel.send({})

    def kill(self, channel: Channel, id: int) -> None:
        """Kill the job with that pid and its descendants, and forget it."""
        process = self._find_process(id)
        process.kill()
        with self._lock:
            self._processes.pop(process.id, None)
        channel.send({})

    def resize(self, channel: Channel, id: str | int, size: list[int]) -> None:
        self._find_process(id).resize(size)
        self.describe(channel, id)

    def signal(self, channel: Channel, id: str, name: str, once: str) -> None:
        """Signal a terminal's foreground job, unless the idempotency key `once` was used, and describe it."""
        if self._claim_key(once):
            self._find_process(id).signal(name)
        self.describe(channel, id)

    def describe(self, channel: Channel, id: str | int) -> None:
        channel.send(self._find_process(id).describe())

    def processes(self, channel: Channel) -> None:
        descriptions = [process.describe() for process in list(self._processes.values())]
        channel.send_list("processes", descriptions, per_frame=1)  # A command can be long.

    def cpu_seconds(self, channel: Channel) -> None:
        channel.send({"seconds": procfs.cpu_seconds()})

    def tunnel(self, channel: Channel, port: int) -> None:
        tunnels.relay(channel, port, whole_pod=self._whole_pod)

    def discard(self, channel: Channel, id: str) -> None:
        """Kill the process if it runs, forget it, and keep a late `start` from using its id."""
        with self._lock:
            if process := self._processes.pop(id, None):
                process.kill()
            self._discarded.append(id)
        channel.send({})

    def freeze(self, channel: Channel, turn: int, frozen: bool) -> None:
        """Stop or continue the pod's processes, and the clock of their timeouts.

        `turn` is a serial number that each pause and resume raises. A call with a lower one is ignored.
        """
        with self._lock:
            if turn >= self._pause_serial:
                self._pause_serial, self._is_paused = turn, frozen
                clock.set_stopped(frozen)
                self._apply_freeze()
        channel.send({})

    def capture(self, channel: Channel) -> None:
        """Send the workspace as a tree, with the pod's processes stopped until this call ends."""
        send_workspace(channel, CAPTURE_TIMEOUT_S, self._set_capturing)

    def _set_capturing(self, is_capturing: bool) -> None:
        with self._lock:
            self._is_capturing = is_capturing
            self._apply_freeze()

    def _apply_freeze(self) -> None:
        """Stop the processes during a pause or a capture, and else continue them. Needs `_lock`."""
        if self._is_paused or self._is_capturing:
            self._stopped_pids += procfs.stop_all(whole_pod=self._whole_pod)
        else:
            procfs.continue_all(self._stopped_pids)
            self._stopped_pids.clear()

    def _claim_key(self, key: str) -> bool:
        """Record an idempotency key, and return whether it is new. An empty key is always new."""
        with self._lock:
            if key in self._used_keys:
                return False
            if key:
                self._used_keys.append(key)
            return True

    def _find_process(self, id: str | int) -> ManagedProcess:
        """Return the process with that id, or the running job with that pid. Raises if there is none."""
        for process in list(self._processes.values()):
            if process.id == id or (process.job and process.pid == id and not process.ending):
                return process
        raise CallError("unknown_process", "There is no such process.")

    def _register(self, process: ManagedProcess) -> None:
        """Add a process, and forget ended jobs. Raises if the pod is frozen or at a limit. Needs `_lock`."""
        if self._is_paused or self._is_capturing:
            raise CallError("busy", "The pod is frozen.")
        for ended in [each for each in self._processes.values() if each.job and each.ending]:
            del self._processes[ended.id]
        if process.size:
            self._make_room_for_terminal()
        if process.job and sum(bool(each.job) for each in self._processes.values()) >= MAX_JOBS:
            raise CallError("invalid", f"There can be {MAX_JOBS} commands running at once. Kill one first.")
        self._processes[process.id] = process

    def _make_room_for_terminal(self) -> None:
        """Forget the oldest ended terminal if terminals are at their limit. Raises if none has ended."""
        terminals = [process for process in self._processes.values() if process.size]
        if len(terminals) >= MAX_TERMINALS:
            if not (ended := next((each for each in terminals if each.ending), None)):
                raise CallError(
                    "invalid", f"There can be {MAX_TERMINALS} terminals at once. Delete one first."
                )
            del self._processes[ended.id]


def _with_local_bin(env: dict[str, str]) -> dict[str, str]:
    """Return the variables with the workspace's .local/bin, where pip and npm install programs, on PATH."""
    folder, path = f"{env.get('WORKSPACE')}/.local/bin", env.get("PATH", os.defpath)
    if "WORKSPACE" not in env or folder in path.split(":"):
        return env
    return env | {"PATH": f"{folder}:{path}"}


def _with_safe_home(env: dict[str, str]) -> dict[str, str]:
    """Return the variables with root's $HOME outside the workspace, where others could plant a .bashrc."""
    is_exposed = os.geteuid() == 0 and env.get("HOME") == env.get("WORKSPACE")
    return env | {"HOME": "/root"} if is_exposed else env


def _stream_output(channel: Channel, process: ManagedProcess, offsets: list[int]) -> None:
    """Send the process's description, and then its output or keepalives until it has ended."""
    channel.socket.settimeout(LISTENER_TIMEOUT_S)
    channel.send(process.describe())
    header: JsonObject = {"ending": None}
    while not header["ending"]:
        header, data = process.read_and_advance(offsets, KEEPALIVE_S)
        channel.send(header, data)
