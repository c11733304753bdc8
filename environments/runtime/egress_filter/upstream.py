"""The filter's side of the network: its name servers, and its connections to the allowed servers."""

import asyncio
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from ipaddress import ip_network
from pathlib import Path

from environments.runtime.egress import DNS_PORT
from environments.runtime.egress_filter.dns import MAX_MESSAGE_BYTES

RESOLV_CONF = Path("/etc/resolv.conf")
CACHE_S = 30
MAX_CACHED_NAMES = 4096
LOOKUP_THREADS = 256
QUERY_TIMEOUT_S = 2
CONNECT_TIMEOUT_S = 5

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Outside:
    def __init__(self) -> None:
        self._cache: dict[str, tuple[float, list[str]]] = {}
        self._threads = ThreadPoolExecutor(LOOKUP_THREADS)
        self._name_servers = ["127.0.0.1"]
        with suppress(OSError):
            listed = re.findall(r"^nameserver\s+(\S+)", RESOLV_CONF.read_text(), re.MULTILINE)
            self._name_servers = listed or self._name_servers

    async def look_up(self, name: str) -> list[str]:
        """Return the addresses of a host name, or none if it has none. Raises OSError if DNS fails."""
        expires_at, addresses = self._cache.get(name, (0, []))
        if time.monotonic() > expires_at:
            addresses = await asyncio.get_running_loop().run_in_executor(self._threads, _resolve, name)
            if len(self._cache) >= MAX_CACHED_NAMES:
                self._cache.clear()
            if addresses:
                self._cache[name] = time.monotonic() + CACHE_S, addresses
        return addresses

    async def connect(self, address: str, port: int) -> Streams:
        """Open a connection to an IP address, or raise OSError."""
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            return await asyncio.open_connection(address, port)

    async def forward(self, query: bytes, *, over_tcp: bool) -> bytes:
        """Return the response of the first name server that answers a DNS message, or raise OSError."""
        for server in self._name_servers:
            with suppress(OSError, EOFError):
                async with asyncio.timeout(QUERY_TIMEOUT_S):
                    return await (_ask_over_tcp if over_tcp else _ask_over_udp)(server, query)
        raise OSError("No name server answers")


def own_addresses() -> list[str]:
    """Return this machine's addresses. For IPv6 that is each whole /64, since it adds new ones."""
    import psutil  # Late, since a local pod's filter is told them.

    addresses = [each for interface in psutil.net_if_addrs().values() for each in interface]
    ipv4 = [each.address for each in addresses if each.family == socket.AF_INET]
    ipv6 = [each.address.partition("%")[0] for each in addresses if each.family == socket.AF_INET6]
    return ipv4 + [str(ip_network(f"{address}/64", strict=False)) for address in ipv6]


async def read_message(reader: asyncio.StreamReader) -> bytes:
    """Read one DNS message from a TCP connection. Raises EOFError."""
    return await reader.readexactly(int.from_bytes(await reader.readexactly(2)))


def write_message(writer: asyncio.StreamWriter, message: bytes) -> None:
    writer.write(len(message).to_bytes(2) + message)


def _resolve(name: str) -> list[str]:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:
            raise
        return []
    return list(dict.fromkeys(str(address[0]).partition("%")[0] for *_, address in found))


async def _ask_over_udp(server: str, query: bytes) -> bytes:
    with socket.socket(socket.AF_INET6 if ":" in server else socket.AF_INET, socket.SOCK_DGRAM) as client:
        client.setblocking(False)
        client.connect((server, DNS_PORT))
        client.send(query)
        return await asyncio.get_running_loop().sock_recv(client, MAX_MESSAGE_BYTES)


async def _ask_over_tcp(server: str, query: bytes) -> bytes:
    reader, writer = await asyncio.open_connection(server, DNS_PORT)
    with closing(writer):
        write_message(writer, query)
        return await read_message(reader)
