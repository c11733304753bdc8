"""One local pod's egress filter, from the node's side. It runs only once the pod has had host names."""

import asyncio
import logging
import socket
import sys
from asyncio.subprocess import PIPE
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import msgspec

from environments.runtime.egress_filter.policy import FilterPolicy
from environments.runtime.egress_filter.refusals import Refusal
from environments.runtime.local.containers.network import PROJECT_FOLDER, START_TIMEOUT_S
from environments.runtime.local.containers.routing import NAME_SERVER

COMMAND = (
    *(sys.executable, "-I", "-c"),
    f"import sys; sys.path.insert(0, {PROJECT_FOLDER!r}); from {__package__}.filter_main import main; main()",
)
MAX_LINE_BYTES = 2**20
RESTART_AFTER_S = 1
LAST_REPORT_S = 0.5

log = logging.getLogger(__name__)


class FilterProcess(AsyncExitStack):
    """Exiting the stack ends the process. Only the pod's network helper can reach its sockets."""

    def __init__(self, path: Path, report: Callable[[list[Refusal]], None]) -> None:
        super().__init__()
        self._report, self._listener = report, self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(path))
        path.chmod(0o600)
        self._listener.listen(1024)
        self._datagrams, far_end = map(self.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
        self.sockets = str(path), far_end.fileno()
        """Where the network helper sends the pod's connections, and its DNS queries."""
        self._policy, self._is_in_force, self._unconfirmed = b"", asyncio.Event(), 0
        self._process: asyncio.subprocess.Process | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_stopping = False

    @property
    def has_started(self) -> bool:
        return self._task is not None

    def set_policy(self, policy: FilterPolicy) -> None:
        """Send the filter a policy, after starting it if need be. What the pod sends meanwhile waits."""
        self._policy = msgspec.json.encode(policy) + b"\n"
        self._is_in_force.clear()
        self._send_policy()
        if not self._task:
            self._task = asyncio.create_task(self._keep_running())
            self.push_async_callback(self._stop, self._task)

    async def wait_until_in_force(self) -> None:
        """Wait until the filter has confirmed the last policy. Raises TimeoutError."""
        await asyncio.wait_for(self._is_in_force.wait(), START_TIMEOUT_S)

    def _send_policy(self) -> None:
        if self._process and self._process.stdin:
            self._unconfirmed += 1
            self._process.stdin.write(self._policy)

    async def _keep_running(self) -> None:
        """Run the process, and again whenever it exits, until the stack is closed."""
        while True:
            cause: object = "it has exited"
            try:
                await self._run_once()
            except (OSError, ValueError) as error:
                cause = error
            if self._is_stopping:
                return
            log.warning("A pod's egress filter starts again: %s", cause)
            await asyncio.sleep(RESTART_AFTER_S)

    async def _run_once(self) -> None:
        """Run the process and pass on its refusals, until it exits or this is cancelled."""
        descriptors = [self._listener.fileno(), self._datagrams.fileno()]
        self._process = process = await asyncio.create_subprocess_exec(
            *(*COMMAND, NAME_SERVER, *map(str, descriptors)),
            stdin=PIPE,
            stdout=PIPE,
            pass_fds=descriptors,
            env={},
            limit=MAX_LINE_BYTES,
            start_new_session=True,
        )
        try:
            self._unconfirmed = 0
            self._send_policy()
            assert process.stdout
            while line := await process.stdout.readline():
                if refusals := msgspec.json.decode(line, type=list[Refusal] | None):
                    self._report(refusals)
                else:
                    self._unconfirmed -= 1
                    if not self._unconfirmed:
                        self._is_in_force.set()
        finally:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _stop(self, task: asyncio.Task[None]) -> None:
        """Give the process a moment to report its last refusals, and then kill it."""
        self._is_stopping = True
        if self._process and self._process.stdin:
            self._process.stdin.close()
            await asyncio.wait([task], timeout=LAST_REPORT_S)
        task.cancel()
        await asyncio.wait([task])
