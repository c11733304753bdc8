"""The HTTP client with which a meter reports to Kimo."""

import socket
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

import msgspec

from environments.meter.wire import PATH, RESOURCES_PATH, MeterReport, Receipt, ResourceReport
from kimo.core.errors import Unavailable

TIMEOUT_S = 15


class UnixConnection(HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost", timeout=TIMEOUT_S)
        self.path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(TIMEOUT_S)
        self.sock.connect(self.path)


class MeterClient:
    """Posts reports to `address`, which is Kimo's URL or the path of its Unix socket."""

    def __init__(self, address: str, token: str) -> None:
        self._address, self._headers = urlsplit(address), {"Authorization": f"Bearer {token}"}

    def send(self, report: MeterReport) -> Receipt:
        """Post the report and return Kimo's receipt. Raises Unavailable on any failure."""
        return self._post(PATH, report)

    def send_resources(self, report: ResourceReport) -> None:
        """Post a sample of what the node's pods use. Raises Unavailable on any failure."""
        self._post(RESOURCES_PATH, report)

    def _post(self, path: str, report: MeterReport | ResourceReport) -> Receipt:
        """Post a report to that path, and return Kimo's receipt. Raises Unavailable on any failure."""
        try:
            with closing(self._make_connection()) as connection:
                connection.request("POST", path, msgspec.json.encode(report), self._headers)
                response = connection.getresponse()
                body = response.read(2**16)
            if response.status != 200:
                raise Unavailable(f"Kimo answered {response.status}: {body[:300].decode(errors='replace')}")
            return msgspec.json.decode(body, type=Receipt)
        except (OSError, HTTPException, msgspec.DecodeError) as error:
            raise Unavailable(f"Kimo cannot be reached: {error}") from None

    def _make_connection(self) -> HTTPConnection:
        if not self._address.scheme:
            return UnixConnection(self._address.path)
        if self._address.scheme == "https":
            return HTTPSConnection(self._address.netloc, timeout=TIMEOUT_S)
        return HTTPConnection(self._address.netloc, timeout=TIMEOUT_S)
