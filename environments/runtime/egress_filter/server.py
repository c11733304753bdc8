"""Answers pods' DNS queries and relays their connections, by the policy of the pod that each comes from."""

import asyncio
import socket
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from environments.runtime.egress import DNS_PORT, HTTP_PORT, MAX_NAME_CHARS
from environments.runtime.egress_filter import dns, sniffing, upstream
from environments.runtime.egress_filter.policy import FilterPolicy
from environments.runtime.egress_filter.refusals import Refusal, RefusalBuffer, RefusalReason, Refused
from environments.runtime.egress_filter.upstream import Outside, Streams

MAX_CONNECTIONS = 256
MAX_QUERIES = 64
MAX_LOOKUPS = 8
"""These three are what one pod may have under way."""
HEAD_TIMEOUT_S = 30
# A kubelet reports a pod's address a moment after its programs have started.
POLICY_WAIT_S = 4
CHUNK_BYTES = 2**16
# Requests are parsed, so they are read in smaller pieces, between which other connections get their turn.
REQUEST_CHUNK_BYTES = 2**12
RESET_ON_CLOSE = struct.pack("ii", 1, 0)
ACCESS_DENIED_ALERT = bytes([21, 3, 3, 0, 2, 2, 49])


@dataclass(eq=False)
class RelayedConnection:
    """A pod's connection to the filter. Its name and address are set once they have been checked."""

    client: asyncio.StreamWriter
    port: int
    name: str = ""
    address: str = ""
    server: asyncio.StreamWriter | None = None

    def abort(self) -> None:
        """Close both sides, so that each sees an error and not a clean end."""
        for writer in filter(None, [self.client, self.server]):
            with suppress(OSError):
                writer.get_extra_info("socket").setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE
                )
            writer.transport.abort()


class FilteredPod:
    """One pod's policy, and what it has under way."""

    def __init__(self, policy: FilterPolicy) -> None:
        self.policy, self.tunnels = policy, set[RelayedConnection]()
        self.lookups = asyncio.Semaphore(MAX_LOOKUPS)


class EgressFilter:
    """A `source` is whatever tells pods apart, and that no pod can forge."""

    def __init__(self, outside: Outside) -> None:
        self.refusals, self._outside = RefusalBuffer(), outside
        self._pods: dict[str, FilteredPod] = {}
        self._under_way = Counter[tuple[str, str]]()

    @property
    def is_idle(self) -> bool:
        return not self._under_way

    def set_policy(self, source: str, policy: FilterPolicy | None) -> None:
        """Give a source its policy, or with None forget it. Connections that this forbids are cut."""
        if (pod := self._pods.get(source)) and policy and pod.policy.owner_id == policy.owner_id:
            pod.policy = policy
            for tunnel in [each for each in pod.tunnels if each.address]:
                try:
                    _check_tunnel(policy, tunnel)
                except Refused:
                    tunnel.abort()
            return
        if pod:
            pod.policy = FilterPolicy(self._pods.pop(source).policy.owner_id, egress=False)
            for tunnel in pod.tunnels:
                tunnel.abort()
        if policy:
            self._pods[source] = FilteredPod(policy)

    async def answer(self, source: str, packet: bytes, own_address: str, *, over_tcp: bool = False) -> bytes:
        """Return the response to a DNS message, or none. The pod reaches the filter at `own_address`."""
        with self._counted("query", source) as count:
            if count > MAX_QUERIES or not (query := dns.parse_query(packet)):
                return b""
            if not (pod := await self._wait_for_pod(source)):
                return query.respond(dns.SERVER_FAILURE)
            try:
                return await self._resolve(pod, query, own_address, over_tcp=over_tcp)
            except Refused as refused:
                if query.record_type != dns.AAAA:  # A program asks for both kinds of address at once.
                    self._record(pod, DNS_PORT, refused)
                return query.respond(dns.NO_SUCH_NAME)
            except OSError:
                return query.respond(dns.SERVER_FAILURE)

    async def serve(self, source: str, port: int, streams: Streams, own_address: str) -> None:
        """Serve a pod's TCP connection to one of the filter's ports, and close it."""
        reader, writer = streams
        tunnel = RelayedConnection(writer, port)
        with closing(writer), self._counted("connection", source) as count:
            try:
                if count > MAX_CONNECTIONS:
                    if pod := self._pods.get(source):
                        self._record(pod, port, Refused(RefusalReason.TOO_MANY_CONNECTIONS))
                    tunnel.abort()
                elif port == DNS_PORT:
                    await self._answer_over_tcp(source, streams, own_address)
                elif pod := await self._wait_for_pod(source):
                    await self._relay(pod, tunnel, reader)
                writer.close()
                await writer.wait_closed()  # A connection counts until its last bytes have been taken.
            except (OSError, EOFError):
                tunnel.abort()

    async def _resolve(
        self, pod: FilteredPod, query: dns.DnsQuery, own_address: str, *, over_tcp: bool
    ) -> bytes:
        """Return the response to a query. No name that is not allowed is sent on. Raises Refused."""
        policy, wants_address = pod.policy, query.record_type in (dns.A, dns.AAAA)
        if policy.rules.is_open and not (wants_address and policy.lists(query.name)):
            return await self._outside.forward(query.packet, over_tcp=over_tcp)
        policy.check_name(query.name)
        if not wants_address:
            return query.respond()
        if not (addresses := await self._look_up(pod, query.name)):
            return query.respond(dns.NO_SUCH_NAME)
        # Where the pod can go straight to the server, it can use any port and protocol.
        is_direct = all(map(policy.rules.reaches, addresses))
        return query.respond(addresses=addresses if is_direct else [own_address])

    async def _answer_over_tcp(self, source: str, streams: Streams, own_address: str) -> None:
        """Answer queries until the client has no more. Raises EOFError, or OSError if it is too slow."""
        reader, writer = streams
        with suppress(EOFError):
            while True:
                async with asyncio.timeout(HEAD_TIMEOUT_S):
                    query = await upstream.read_message(reader)
                    if not (response := await self.answer(source, query, own_address, over_tcp=True)):
                        return
                    upstream.write_message(writer, response)
                    await writer.drain()
                await asyncio.sleep(0)

    async def _relay(self, pod: FilteredPod, tunnel: RelayedConnection, reader: asyncio.StreamReader) -> None:
        """Join the connection to the server that it names, or tell the client why not. Raises OSError."""
        pod.tunnels.add(tunnel)
        requests = sniffing.RequestReader() if tunnel.port == HTTP_PORT else None

        def check_hosts(hosts: list[str]) -> None:
            for host in hosts:  # A server may have other sites at the same address.
                pod.policy.check_name(host)
                if host != tunnel.name:
                    raise Refused(RefusalReason.NOT_ALLOWED, host)

        try:
            async with asyncio.timeout(HEAD_TIMEOUT_S):
                hosts, head = await _read_head(reader, requests)
            tunnel.name = hosts[0]
            check_hosts(hosts)
            server_reader, server = await self._connect(pod, tunnel)
            server.write(head)
            if requests:
                sent = _copy(reader, server, lambda chunk: check_hosts(requests.feed(chunk)), is_parsed=True)
                received = _copy(server_reader, tunnel.client, requests.observe_response)
            else:
                sent, received = _copy(reader, server), _copy(server_reader, tunnel.client)
            directions = [asyncio.create_task(each) for each in (sent, received)]
            try:
                await asyncio.gather(*directions)
            finally:
                for each in directions:
                    each.cancel()
            server.close()
            await server.wait_closed()
        except Refused as refused:
            self._record(pod, tunnel.port, refused)
            if tunnel.server:
                tunnel.abort()
            else:
                tunnel.client.write(_forbidden(refused) if requests else ACCESS_DENIED_ALERT)
        finally:
            pod.tunnels.discard(tunnel)

    async def _connect(self, pod: FilteredPod, tunnel: RelayedConnection) -> Streams:
        """Connect to the first checked address of the tunnel's name that accepts. Raises Refused or OSError.

        The address is used, and not the name, so that a second lookup cannot give another.
        """
        for address in await self._look_up(pod, tunnel.name):
            with suppress(OSError):
                reader, tunnel.server = await self._outside.connect(address, tunnel.port)
                tunnel.address = address
                _check_tunnel(pod.policy, tunnel)  # The policy may have changed meanwhile.
                for writer in (tunnel.client, tunnel.server):
                    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                return reader, tunnel.server
        raise ConnectionRefusedError

    async def _look_up(self, pod: FilteredPod, name: str) -> list[str]:
        """Return the addresses at which the pod may reach an allowed name. Raises Refused or OSError."""
        async with pod.lookups:
            pod.policy.check_name(name)
            addresses = await self._outside.look_up(name)
        return pod.policy.choose_addresses(name, addresses)

    async def _wait_for_pod(self, source: str) -> FilteredPod | None:
        """Return the pod at that source, or None if there still is none after a few seconds."""
        for _ in range(POLICY_WAIT_S * 10):
            if source in self._pods:
                break
            await asyncio.sleep(0.1)
        return self._pods.get(source)

    @contextmanager
    def _counted(self, kind: str, source: str) -> Iterator[int]:
        """Count one more of that kind for the source during the block, and yield how many there now are."""
        self._under_way[kind, source] += 1
        try:
            yield self._under_way[kind, source]
        finally:
            self._under_way[kind, source] -= 1
            if not self._under_way[kind, source]:
                del self._under_way[kind, source]

    def _record(self, pod: FilteredPod, port: int, refused: Refused) -> None:
        now, name = datetime.now(UTC), refused.name[:MAX_NAME_CHARS]
        self.refusals.add([Refusal(pod.policy.owner_id, name, port, refused.reason, 1, now, now)])


def _check_tunnel(policy: FilterPolicy, tunnel: RelayedConnection) -> None:
    policy.check_name(tunnel.name)
    policy.choose_addresses(tunnel.name, [tunnel.address])


async def _read_head(
    reader: asyncio.StreamReader, requests: sniffing.RequestReader | None
) -> tuple[list[str], bytes]:
    """Read until the client has named its server. Return each name that it gave, and the bytes read."""
    if not requests:
        name, head = await sniffing.read_client_hello(reader)
        return [name], head
    head = b""
    while chunk := await reader.read(REQUEST_CHUNK_BYTES):
        head += chunk
        if hosts := requests.feed(chunk):
            return hosts, head
    raise EOFError


async def _copy(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    inspect: Callable[[bytes], None] = lambda chunk: None,
    *,
    is_parsed: bool = False,
) -> None:
    """Copy one direction of a connection, and then its end. `inspect` sees each chunk before it is sent."""
    while chunk := await reader.read(REQUEST_CHUNK_BYTES if is_parsed else CHUNK_BYTES):
        inspect(chunk)
        writer.write(chunk)
        await writer.drain()
        await asyncio.sleep(0)
    with suppress(OSError):
        writer.write_eof()


def _forbidden(refused: Refused) -> bytes:
    """Return the HTTP response that tells a client of a refusal."""
    body = f"Kimo's egress filter refused {refused.name or 'this request'}: {refused.reason}\n"
    head = f"HTTP/1.1 403 Forbidden\r\nContent-Type: text/plain\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Connection: close\r\n\r\n{body}".encode()
