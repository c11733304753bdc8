"""Tests of HTTP framing and limits, on both the client's side and the upstream's."""

import pytest

from environments.gateway import limits
from environments.gateway.exchange import Exchange
from environments.gateway.frames import FrameTracker
from environments.kinds.workspaces.models import Environment
from tests.environments.gateway.conftest import OK, request, status
from tests.support.waiting import eventually, throughout

CHUNKED = b"2\r\nhi\r\n0\r\n\r\n"
AMBIGUOUS = {
    "length and chunks": request("POST /", "Content-Length: 4", "Transfer-Encoding: chunked", body=CHUNKED),
    "chunks and length": request("POST /", "Transfer-Encoding: chunked", "Content-Length: 4", body=CHUNKED),
    "two lengths": request("POST /", "Content-Length: 1", "Content-Length: 2", body=b"hi"),
    "a list of lengths": request("POST /", "Content-Length: 2, 2", body=b"hi"),
    "a signed length": request("POST /", "Content-Length: +2", body=b"hi"),
    "another coding": request("POST /", "Transfer-Encoding: gzip, chunked", body=CHUNKED),
    "chunked twice": request(
        "POST /", "Transfer-Encoding: chunked", "Transfer-Encoding: chunked", body=CHUNKED
    ),
    "an empty coding": request("POST /", "Transfer-Encoding:", "Content-Length: 2", body=b"hi"),
    "a space before the colon": request("POST /", "Transfer-Encoding : chunked", body=CHUNKED),
    "a folded header": request("POST /", "A: b", " Transfer-Encoding: chunked"),
    "a bare line feed": request("POST /", "A: b\nContent-Length: 2", body=b"hi"),
    "a bad chunk size": request("POST /", "Transfer-Encoding: chunked", body=b"0x2\r\nhi\r\n0\r\n\r\n"),
    "chunks in 1.0": request("POST /", "Transfer-Encoding: chunked", body=CHUNKED).replace(b"1.1", b"1.0"),
    "two hosts": request("GET /", "Host: other.localhost"),
    "no host": b"GET / HTTP/1.1\r\n\r\n",
    "a tunnel": request("CONNECT app.localhost:1"),
    "no HTTP": b"\x16\x03\x01\x02\x00",
}


def test_ambiguous_framing_is_refused_and_nothing_is_forwarded(send, upstream):
    assert {name: status(send(data)) for name, data in AMBIGUOUS.items()} == dict.fromkeys(AMBIGUOUS, 400)
    assert upstream.received == b""


def test_an_oversized_request_head_returns_431_even_if_unterminated(send):
    assert status(send(request("GET /", "A: " + "a" * 60_000))) == 200
    assert status(send(request("GET /", "A: " + "a" * 70_000))) == 431
    assert status(send(b"GET / HTTP/1.1\r\nA: " + b"a" * 10**6)) == 431


@pytest.mark.parametrize(
    ("limit", "data", "expected"),
    [
        ("HEAD_TIMEOUT_S", b"GET / HT", b"HTTP/1.1 408"),
        ("KEEPALIVE_TIMEOUT_S", b"", b""),
        ("BODY_TIMEOUT_S", request("POST /", "Content-Length: 9", body=b"hi"), b"HTTP/1.1 408"),
        ("RESPONSE_TIMEOUT_S", request(), b"HTTP/1.1 504"),
    ],
    ids=["head", "between requests", "body", "answer"],
)
def test_idle_time_is_bounded(send, upstream, monkeypatch, limit, data, expected):
    monkeypatch.setattr(limits, limit, 0.5)
    upstream.answer = b""
    assert send(data)[:12] == expected


def test_held_requests_are_bounded_in_number_and_time(environment, gateway, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_PER_WORKLOAD", 3)
    monkeypatch.setattr(limits, "HOLD_TIMEOUT_S", 2)
    monkeypatch.setattr("environments.gateway.targets.wake", lambda target: None)
    environment.do("restart")
    connections = [gateway() for _ in range(5)]
    for connection in connections:
        connection.sendall(request())
    answers = [connection.makefile("rb").read() for connection in connections]
    assert {status(answer) for answer in answers} == {503}
    assert sorted(b"too_many_waiting" in answer for answer in answers) == [False] * 3 + [True] * 2


def test_a_full_gateway_still_wakes_another_environment(environment, send, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD", 0)
    environment.do("suspend")
    assert b"is starting" in send(request("GET /", "Accept: text/html"))
    assert environment["status"] == "starting"


def test_pipelined_requests_are_answered_in_order(send, upstream):
    answers = send(request("GET /1", close=False) + request("GET /2"))
    assert answers.count(b"200 OK") == 2
    assert upstream.received.index(b"/1") < upstream.received.index(b"/2")


@pytest.mark.parametrize("framing", ["Content-Length: 100", "Transfer-Encoding: chunked"])
def test_a_response_before_the_request_body_ends_closes_the_connection(send, framing):
    answer = send(request("POST /", framing, body=b"2\r\nab\r\n", close=False))
    assert answer.endswith(b"Connection: close\r\n\r\nok")


def test_trailers_cannot_pass_for_headers(send, upstream):
    first = request(
        "POST /", "Transfer-Encoding: chunked", body=b"2\r\nhi\r\n0\r\nEvil: 1\r\n\r\n", close=False
    )
    assert send(first + request()).count(b"200 OK") == 2
    assert CHUNKED in upstream.received
    assert b"Evil" not in upstream.received


def test_an_offer_of_h2c_is_declined_and_the_body_kept(send, upstream):
    offer = ("Connection: Upgrade, close", "Upgrade: h2c", "Content-Length: 2")
    assert status(send(request("POST /", *offer, body=b"hi", close=False))) == 200
    eventually(lambda: upstream.received.endswith(b"\r\n\r\nhi"))
    assert b"Upgrade" not in upstream.received


def test_bytes_after_a_declined_upgrade_are_not_forwarded(send, upstream):
    upgrade = request("GET /", "Connection: Upgrade", "Upgrade: websocket", close=False)
    assert status(send(upgrade + request("GET /smuggled"))) == 200
    assert b"smuggled" not in upstream.received


def test_an_http_1_0_request_with_an_absolute_url_is_proxied(send, upstream):
    upstream.answer = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + CHUNKED
    assert send(b"GET http://APP.localhost:1/a?b HTTP/1.0\r\n\r\n").endswith(b"Connection: close\r\n\r\nhi")
    assert upstream.received.startswith(b"GET /a?b HTTP/1.1\r\n")


def test_head_interim_and_204_responses_are_relayed_without_a_body(send, upstream):
    upstream.answer = b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n"
    assert send(request("HEAD /", close=False) + request("HEAD /")).count(b"Content-Length: 99") == 2
    upstream.answer = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n"
    assert send(request()) == upstream.answer[:-2] + b"Connection: close\r\n\r\n"


def test_a_workload_cannot_answer_for_the_next_request(send, upstream):
    upstream.answer = OK + b"HTTP/1.1 302 Planted\r\nContent-Length: 0\r\n\r\n"
    answers = send(request(close=False) + request())
    assert (answers.count(b"200 OK"), answers.count(b"Planted")) == (2, 0)


@pytest.mark.parametrize("code", [204, 304])
def test_a_204_or_304_response_cannot_carry_a_body(send, upstream, code):
    upstream.answer = b"HTTP/1.1 %d None\r\nContent-Length: %d\r\n\r\n%b" % (code, len(OK), OK)
    assert b"200 OK" not in send(request())


def test_a_retried_request_keeps_backpressure_from_its_client(gateway, upstream, monkeypatch):
    """Interim responses fill the client's buffers, and the request can still be retried after them."""
    attached, attach = [], Exchange.attach
    monkeypatch.setattr(Exchange, "attach", lambda *args: attached.append(args[:2]) or attach(*args))
    monkeypatch.setattr(limits, "DRAIN_TIMEOUT_S", 0)
    upstream.answer = b"HTTP/1.1 103 Hints\r\nLink: %b\r\n\r\n" % bytes(b"a" * 2**15) * 1000
    with gateway() as client:
        client.sendall(request())
        eventually(lambda: attached[0][0].client.congested)
        Environment.objects.update(generation=2)
        eventually(lambda: len(attached) == 2)
        throughout(lambda: attached[0][0].client.transport.get_write_buffer_size() < 2**20, 1)


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"nonsense\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nA: " + b"a" * 10**6,
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"HTTP/1.1 101 Unasked\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        b"HTTP/1.1 199 Interim\r\nContent-Length: %d\r\n\r\n%b" % (len(OK), OK * 2),
        b"HTTP/1.1 103 Hints\r\nContent-Length: %d\r\n\r\n%b" % (len(OK), OK * 2),
    ],
    ids=["nothing", "nonsense", "endless head", "ambiguous", "upgrade", "odd interim", "interim with a body"],
)
def test_an_invalid_response_returns_502_and_is_not_retried(send, upstream, answer):
    upstream.answer, upstream.closes = answer, True
    assert status(send(request("POST /"))) == status(send(request())) == 502
    assert upstream.received.count(b"Host: app") - upstream.received.count(b"-Host: app") == 2


def test_a_truncated_response_gets_no_final_chunk(send, upstream):
    upstream.answer, upstream.closes = (
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n",
        True,
    )
    assert send(request(close=False)).endswith(b"2\r\nhi\r\n")


def test_a_close_delimited_response_is_relayed_chunked(send, upstream):
    upstream.answer, upstream.closes = b"HTTP/1.0 200 OK\r\n\r\nhi", True
    assert send(request(close=False) + request()).count(CHUNKED) == 2


@pytest.mark.parametrize("step", [1, 3, 1000, 10**6])
def test_websocket_frames_are_tracked_across_any_split(step):
    ping, text = b"\x89\x84mask\x81\x81\x81\x81", b"\x82\x7f" + (70_000).to_bytes(8) + b"\x89" * 70_000
    frames = FrameTracker()
    for data, is_data in [
        (ping * 3, False),
        (text, True),
        (ping, False),
        (b"\x81\x7e\x00\x80" + bytes(128), True),
    ]:
        found = [frames.scan_for_data(data[start : start + step]) for start in range(0, len(data), step)]
        assert (any(found), frames.can_close) == (is_data, True)
