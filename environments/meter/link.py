"""A meter's way to Kimo."""

import http.client
import socket
from contextlib import closing
from urllib.parse import urlsplit

import msgspec

from environments.meter.wire import PATH, Receipt, Report
from kimo.core.errors import Unavailable

TIMEOUT_S = 15


class UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost", timeout=TIMEOUT_S)
        self.path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(TIMEOUT_S)
        self.sock.connect(self.path)


class Link:
    """`address` is Kimo's URL, or the path of its socket."""

    def __init__(self, address: str, token: str) -> None:
        self._address, self._headers = urlsplit(address), {"Authorization": f"Bearer {token}"}

    def send(self, report: Report) -> Receipt:
        try:
            with closing(self._connection()) as connection:
                connection.request("POST", PATH, msgspec.json.encode(report), self._headers)
                answer = connection.getresponse()
                body = answer.read(2**16)
            if answer.status != 200:
                raise Unavailable(f"Kimo answered {answer.status}: {body[:300].decode(errors='replace')}")
            return msgspec.json.decode(body, type=Receipt)
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            raise Unavailable(f"Kimo cannot be reached: {error}") from None

    def _connection(self) -> http.client.HTTPConnection:
        if not self._address.scheme:
            return UnixConnection(self._address.path)
        kind = http.client.HTTPSConnection if self._address.scheme == "https" else http.client.HTTPConnection
        return kind(self._address.netloc, timeout=TIMEOUT_S)
