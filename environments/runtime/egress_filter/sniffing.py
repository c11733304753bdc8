"""Finds the host name that a connection is for: in TLS's ClientHello, or in each HTTP request."""

import asyncio
import io
import re
from urllib.parse import urlsplit

import h11

from environments.runtime.egress import MAX_NAME_CHARS
from environments.runtime.egress_filter.refusals import RefusalReason, Refused

HANDSHAKE, CLIENT_HELLO, SERVER_NAME, HOST_NAME = 22, 1, 0, 0
MAX_HEAD_BYTES = 2**16
MAX_RECORDS = 64


async def read_client_hello(reader: asyncio.StreamReader) -> tuple[str, bytes]:
    """Read a ClientHello, and return its server name with the bytes that were read. Raises Refused."""
    received, message = b"", b""
    for _ in range(MAX_RECORDS):
        header = await reader.readexactly(5)
        size = int.from_bytes(header[3:])
        if header[0] != HANDSHAKE or len(message) + size > MAX_HEAD_BYTES:
            break
        message += (fragment := await reader.readexactly(size))
        received += header + fragment
        if len(message) >= 4 + int.from_bytes(message[1:4]):
            return _find_server_name(message), received
    raise Refused(RefusalReason.NO_NAME)


def _find_server_name(message: bytes) -> str:
    """Return the one host name in a ClientHello, or raise Refused. See RFC 8446, 4.1.2, and RFC 6066, 3."""

    def vector(source: io.BytesIO, length_bytes: int) -> bytes:
        return source.read(int.from_bytes(source.read(length_bytes)))

    handshake, names = io.BytesIO(message), []
    kind, hello = int.from_bytes(handshake.read(1)), io.BytesIO(vector(handshake, 3))
    hello.seek(2 + 32)  # The version and the random value.
    _session_id, _ciphers, _compression, rest = (vector(hello, size) for size in (1, 2, 1, 2))
    extensions = io.BytesIO(rest)
    while extension := extensions.read(2):
        data = io.BytesIO(vector(extensions, 2))
        entries = io.BytesIO(vector(data, 2) if int.from_bytes(extension) == SERVER_NAME else b"")
        while entry := entries.read(1):
            names.append((entry[0], vector(entries, 2)))
    if kind != CLIENT_HELLO or [name_type for name_type, _ in names] != [HOST_NAME]:
        raise Refused(RefusalReason.NO_NAME)
    return _clean(names[0][1])


class RequestReader:
    """Follows the HTTP/1 requests that a client sends on one connection, to find the host of each."""

    def __init__(self) -> None:
        self._parser = _new_parser()
        self._wants_upgrade = self._is_upgraded = False

    def feed(self, chunk: bytes) -> list[str]:
        """Return the hosts that are named by the requests whose heads end in this chunk. Raises Refused."""
        if self._is_upgraded:
            return []
        hosts = []
        self._parser.receive_data(chunk)
        try:
            while (event := self._parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    hosts += _hosts_of(event)
                    self._wants_upgrade = any(name == b"upgrade" for name, _ in event.headers)
                elif isinstance(event, h11.EndOfMessage):
                    rest, self._parser = self._parser.trailing_data[0], _new_parser()
                    if rest:  # No bytes would mean the end of the connection.
                        self._parser.receive_data(rest)
        except (h11.RemoteProtocolError, ValueError):
            raise Refused(RefusalReason.NO_NAME) from None
        return hosts

    def observe_response(self, chunk: bytes) -> None:
        """Stop reading requests if the server has agreed to another protocol, such as WebSocket."""
        self._is_upgraded |= self._wants_upgrade and chunk.startswith(b"HTTP/1.1 101 ")


def _new_parser() -> h11.Connection:
    return h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)


def _hosts_of(request: h11.Request) -> list[str]:
    """Return the host in a request's Host header, and any in its target. Raises ValueError without one."""
    (authority,) = (value for name, value in request.headers if name == b"host")
    authorities = [authority]
    if not request.target.startswith((b"/", b"*")):  # It is meant for a proxy.
        authorities.append(urlsplit(request.target).netloc or request.target)
    return [_clean(re.sub(rb":\d*\Z", b"", each)) for each in authorities]


def _clean(name: bytes) -> str:
    """Return the name in lower case, cut to a host name's length, with ? for each byte that none has."""
    return re.sub(rb"[^a-z0-9_.-]", b"?", name.lower().removesuffix(b".")[: MAX_NAME_CHARS + 1]).decode()
