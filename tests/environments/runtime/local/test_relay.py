"""Tests of the relay between the machine and a pod's ports, with both sides on loopback."""

import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from environments.runtime.local.containers.helper.relay import Relay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It uses epoll")


@pytest.fixture
def endpoints():
    """Yield the app's listener, and a function that connects to it through the relay."""
    with socket.create_server(("127.0.0.1", 0)) as app, socket.create_server(("127.0.0.1", 0)) as front:
        (relay := Relay(["127.0.0.2", "127.0.0.1"])).listen(front, app.getsockname()[1])
        readable, writable = os.pipe()
        (thread := threading.Thread(target=relay.run_until_closed, args=[readable])).start()
        yield app, lambda: socket.create_connection(front.getsockname(), timeout=20)
        os.close(writable), thread.join(), os.close(readable)


def test_each_direction_closes_independently_and_loses_no_data(endpoints):
    (app, connect), data = endpoints, os.urandom(20_000_000)

    def send(connection):
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)

    with connect() as client, app.accept()[0] as server, ThreadPoolExecutor() as threads:
        for sender, receiver in ((client, server), (server, client)):
            threads.submit(send, sender)
            assert receiver.makefile("rb").read() == data


def test_a_connection_that_is_not_read_does_not_hold_up_another(endpoints):
    app, connect = endpoints
    with connect() as flood, app.accept()[0]:
        flood.settimeout(0.5)
        with pytest.raises(TimeoutError):
            flood.sendall(bytes(200_000_000))
        with connect() as client, app.accept()[0] as server:
            client.sendall(b"hello")
            assert server.recv(5) == b"hello"


def test_a_closed_port_resets_the_connection(endpoints):
    app, connect = endpoints
    app.close()
    with pytest.raises(ConnectionResetError), connect() as client:
        client.recv(1)
