"""A pod's namespaces and network, from the node's side: its helper, its ports, and pasta for egress."""

import asyncio
import itertools
import marshal
import socket
import sys
from asyncio.subprocess import PIPE
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import environments
from environments.runtime.local.containers import routing
from environments.runtime.local.containers.accounts import Account
from environments.runtime.local.containers.helper import main as helper
from environments.runtime.local.containers.helper.relay import CONNECTED
from environments.runtime.local.containers.ids import IdMap
from environments.runtime.local.containers.routing import RoutingRule
from environments.runtime.local.engine import Streams

START_TIMEOUT_S = 30
# Above the range from which the kernel picks ports for outgoing connections. Each pod has an address of
# its own, so all pods can use the same few numbers.
FIRST_PRIVATE_PORT = 61000
PROJECT_FOLDER = str(Path(environments.__file__).parents[1])
HELPER_COMMAND = (
    *(sys.executable, "-I", "-S", "-c"),
    f"import sys; sys.path.append({PROJECT_FOLDER!r}); from {helper.__name__} import main; main()",
)


class PodNetwork(AsyncExitStack):
    """One pod's network. Exiting the stack closes the pod's ports, and kills its network helper and pasta."""

    helper: asyncio.subprocess.Process

    def __init__(self, staging: Path, pasta: str) -> None:
        super().__init__()
        self._probe_socket, self._pasta = staging / "probes", pasta
        self._listeners: list[tuple[socket.socket, int]] = []
        self._router, self._has_ipv6 = "", False

    def publish(self, port: int, host: str, number: int) -> None:
        """Listen at `host`:`number`, and relay that to the pod's `port`. Call this before `start`."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, number), family=family, backlog=1024)
        self._listeners.append((self.enter_context(listener), port))

    def publish_privately(self, ports: Iterable[int], host: str) -> list[int]:
        """Publish each port at a free number of a loopback address, and return the numbers."""
        numbers, candidates = [], itertools.count(FIRST_PRIVATE_PORT)
        for port in ports:
            while (number := next(candidates)) < 2**16:
                with suppress(OSError):
                    self.publish(port, host, number)
                    break
            else:
                raise OSError(f"No port can be opened at {host}")
            numbers.append(number)
        return numbers

    async def start(
        self,
        hostname: str,
        ids: IdMap,
        account: Account,
        rules: list[RoutingRule],
        egress_filter: tuple[str, int] | None = None,
    ) -> None:
        """Create the pod's user, network, IPC and UTS namespaces. With no `rules` it gets no router.

        `egress_filter` has the path of the filter's listener, and a descriptor for its datagrams.
        """
        probes = self.enter_context(socket.socket(socket.AF_UNIX))
        probes.bind(str(self._probe_socket))
        probes.listen()
        self._listeners.append((probes, 0))
        listeners = [(listener.fileno(), port) for listener, port in self._listeners]
        descriptors = [descriptor for descriptor, _ in listeners] + (
            [egress_filter[1]] if egress_filter else []
        )
        self.helper = await self._spawn(*HELPER_COMMAND, pass_fds=descriptors)
        for listener, _ in self._listeners:
            listener.close()
        await _read_line(self.helper, "The network helper")
        Path(f"/proc/{self.helper.pid}/uid_map").write_text(ids.format_map(account.uid))
        Path(f"/proc/{self.helper.pid}/gid_map").write_text(ids.format_map(account.gid))
        self._has_ipv6 = bool(rules) and _has_ipv6_route()
        addresses = list(routing.POD_ADDRESSES[: 1 + self._has_ipv6])
        to_filter = egress_filter and (routing.NAME_SERVER, *egress_filter)
        self._router = await self._ask_helper(
            (hostname, addresses, self._usable(rules), listeners, to_filter)
        )

    @property
    def router_problem(self) -> str:
        """Why the pod has no router although it was given rules, or ""."""
        return "" if self._router.isdigit() else self._router

    async def replace_rules(self, rules: list[RoutingRule]) -> None:
        """Put these rules in force in the pod's router, also for open connections. Raises OSError."""
        await self._ask_helper(self._usable(rules))

    async def start_egress(self) -> str:
        """Connect the pod's router, if any, to the host's network with pasta. Returns an error or ""."""
        if not self._router.isdigit():
            return self._router
        process = f"/proc/{self.helper.pid}"
        options = ["--foreground", "--quiet", "--config-net", "--pid=/dev/stdout", "--runas=0:0"]
        options += [f"--userns={process}/ns/user", f"--netns={process}/fd/{self._router}", "--ns-ifname=out"]
        options += [f"--{each}=none" for each in ("tcp-ports", "udp-ports", "tcp-ns", "udp-ns")]
        options += [f"--dns-forward={routing.NAME_SERVER}", f"--map-host-loopback={routing.HOST_LOOPBACK}"]
        options += ["--no-map-gw", "--no-dhcp", "--no-dhcpv6", "--no-ra", "--netmask=28"]
        options += [] if self._has_ipv6 else ["--ipv4-only"]
        for family in range(1 + self._has_ipv6):
            options += [f"--address={routing.ROUTER_ADDRESSES[family]}"]
            options += [f"--gateway={routing.GATEWAY_ADDRESSES[family]}"]
        try:
            await _read_line(await self._spawn(self._pasta, *options), "pasta")
        except OSError as error:
            return str(error)
        return ""

    async def connect(self, port: int) -> Streams:
        """Open a connection to any port of the pod, or raise OSError."""
        reader, writer = await asyncio.open_unix_connection(self._probe_socket)
        try:
            writer.write(port.to_bytes(2))
            if await reader.read(1) != CONNECTED:
                raise ConnectionRefusedError
        except BaseException:
            writer.close()
            raise
        return reader, writer

    def _usable(self, rules: list[RoutingRule]) -> list[tuple[object, ...]]:
        return [tuple(rule) for rule in rules if self._has_ipv6 or ":" not in rule.network]

    async def _ask_helper(self, message: Any) -> str:
        """Send the helper a message, and return its reply. Raises OSError."""
        assert self.helper.stdin
        self.helper.stdin.write(marshal.dumps(message))
        return await _read_line(self.helper, "The network helper")

    async def _spawn(self, *command: str, pass_fds: Sequence[int] = ()) -> asyncio.subprocess.Process:
        """Start a process with pipes and an empty environment. It is killed when the network is closed."""
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, pass_fds=pass_fds, env={}, start_new_session=True
        )
        self.push_async_callback(_kill_and_wait, process)
        return process


async def _read_line(process: asyncio.subprocess.Process, name: str) -> str:
    """Return a process's next line. If it exits instead, raise OSError with its last error."""
    assert process.stdout
    assert process.stderr
    try:
        async with asyncio.timeout(START_TIMEOUT_S):
            if line := await process.stdout.readline():
                return line.decode().strip()
            errors = (await process.stderr.read()).decode(errors="replace").strip().splitlines()
    except TimeoutError:
        raise OSError(f"{name} did not start in {START_TIMEOUT_S} s") from None
    causes = [line for line in errors if "/dev/net/tun" in line] or errors[-1:] or ["it gave no cause"]
    raise OSError(f"{name} failed ({causes[0]})")


async def _kill_and_wait(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()


def _has_ipv6_route() -> bool:
    """Return whether the host has a default IPv6 route on an interface other than loopback."""
    with suppress(OSError):
        routes = map(str.split, Path("/proc/net/ipv6_route").read_text().splitlines())
        return any(bits == "00" and rest[-1] != "lo" for _, bits, *rest in routes)
    return False
