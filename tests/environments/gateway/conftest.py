"""Fixtures that run a gateway in this process, in front of an upstream with a scripted response."""

import asyncio
import socket
import threading
from contextlib import suppress

import pytest
import uvloop

from environments.gateway.server import Gateway
from environments.kinds.workspaces.models import Environment
from kimo.config.serving import ShutdownTimeouts
from tests.support.waiting import eventually, free_port

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


class Upstream:
    """A server that sends `answer` after each request head, and then disconnects if `closes` is true."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.received, self.answer, self.closes = b"", OK, False
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[self.listener.accept()[0]], daemon=True).start()

    def _serve(self, connection):
        with connection, suppress(OSError):
            while data := connection.recv(2**16):
                self.received += data
                if b" HTTP/1.1\r\nHost" in data:
                    connection.sendall(self.answer)
                    if self.closes:
                        return


@pytest.fixture
def upstream():
    server = Upstream()
    yield server
    server.listener.close()


@pytest.fixture
def environment(api, upstream):
    made = api.environment({"quiet_paths": ["/health"]}, host="app", public=True)
    ports = {"web": upstream.listener.getsockname()[1]}
    Environment.objects.update(state="active", pod_ip="127.0.0.1", pod_ports=ports)
    return made


@pytest.fixture
def shutdown_timeouts():
    return ShutdownTimeouts()


@pytest.fixture
def gateway(environment, shutdown_timeouts, monkeypatch):
    monkeypatch.setattr("environments.gateway.targets.report_failure", lambda target: None)
    port, loop, stopping = free_port(), uvloop.new_event_loop(), asyncio.Event()

    async def serve():
        await Gateway().serve("127.0.0.1", port, stopping, *shutdown_timeouts)

    def connect():
        return socket.create_connection(("127.0.0.1", port), timeout=20)

    thread = threading.Thread(target=loop.run_until_complete, args=[serve()])
    thread.start()
    eventually(connect).close()
    connect.begin_shutdown = lambda: loop.call_soon_threadsafe(stopping.set)
    yield connect
    connect.begin_shutdown()
    thread.join()
    loop.close()


@pytest.fixture
def send(gateway):
    """Return a function that sends raw bytes, and reads until the gateway closes the connection."""

    def exchange(data):
        with gateway() as connection, connection.makefile("rb") as answer:
            connection.sendall(data)
            return answer.read()

    return exchange


def request(line="GET /", *headers, body=b"", close=True):
    lines = [f"{line} HTTP/1.1", "Host: app.localhost", *headers, *["Connection: close"] * close]
    return "\r\n".join([*lines, "", ""]).encode() + body


def status(answer):
    return int(answer[9:12])
