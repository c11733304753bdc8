"""Tests of what a gateway does between SIGTERM and its exit."""

import pytest

from environments.kinds.workspaces.models import Environment
from kimo.config.serving import ShutdownTimeouts
from tests.environments.gateway.conftest import request, status
from tests.support.waiting import eventually

PROBE = b"GET /.kimo/healthz HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n"


@pytest.mark.parametrize("shutdown_timeouts", [ShutdownTimeouts(delay_s=3)])
def test_during_the_shutdown_delay_responses_close_the_connection(gateway, send):
    with gateway() as kept, kept.makefile("rb") as reader:
        kept.sendall(request(close=False))
        assert b"Connection: close" not in kept.recv(1000)
        assert status(send(PROBE)) == 200
        gateway.begin_shutdown()
        eventually(lambda: status(send(PROBE)) == 503)
        kept.sendall(request("POST /", close=False))
        assert reader.read().endswith(b"Connection: close\r\n\r\nok")


@pytest.mark.parametrize("shutdown_timeouts", [ShutdownTimeouts(grace_s=0)])
@pytest.mark.parametrize(("state", "expected"), [("active", 504), ("starting", 503)])
def test_after_the_grace_period_the_status_tells_whether_a_request_was_forwarded(
    gateway, upstream, monkeypatch, state, expected
):
    woken, upstream.answer = [], b""
    monkeypatch.setattr("environments.gateway.targets.wake", woken.append)
    if state == "starting":
        Environment.objects.update(state=state, pod_ip="")
    with gateway() as connection, connection.makefile("rb") as answer:
        connection.sendall(request("POST /", close=False))
        eventually(lambda: woken or upstream.received)
        gateway.begin_shutdown()
        assert status(answer.read()) == expected
