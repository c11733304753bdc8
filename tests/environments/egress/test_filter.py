"""Tests of the filter in this process, with no pod."""

import asyncio
import socket
import ssl
from contextlib import AsyncExitStack, closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from environments.egress import service
from environments.runtime.egress_filter import dns, server, sniffing, upstream
from environments.runtime.egress_filter.policy import FilterPolicy
from environments.runtime.egress_filter.refusals import MAX_REFUSALS, Refused
from environments.runtime.pod import Phase, Pod
from environments.runtime.spec import Owner, PodRef
from environments.runtime.workloads import PodEvent

FILTER_ADDRESS = "192.0.2.1"


def query(name, record_type=dns.A):
    labels = b"".join(bytes([len(each)]) + each for each in name.encode().split(b"."))
    return dns.HEADER.pack(7, 0x100, 1, 0, 0, 0) + labels + b"\0" + record_type.to_bytes(2) + b"\0\1"


def client_hello(name):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def server_name_in(data):
    async def read():
        reader = asyncio.StreamReader()
        reader.feed_data(data), reader.feed_eof()
        return await sniffing.read_client_hello(reader)

    return asyncio.run(read())


def filter_for(outside, *names):
    egress_filter = server.EgressFilter(outside)
    egress_filter.set_policy("pod", FilterPolicy("ses_1", names))
    return egress_filter


async def connect(egress_filter, opened, port=80):
    """Return the streams of a new connection to the filter."""
    near, far = socket.socketpair()
    streams = await asyncio.open_connection(sock=far)
    task = asyncio.create_task(egress_filter.serve("pod", port, streams, FILTER_ADDRESS))
    opened.push_async_callback(asyncio.wait_for, task, 10)
    reader, writer = await asyncio.open_connection(sock=near)
    return reader, opened.enter_context(closing(writer))


def test_a_server_name_is_found_however_the_hello_is_split():
    hello = client_hello("Site.Test")
    pieces = [hello[5:][at : at + 40] for at in range(0, len(hello) - 5, 40)]
    split = b"".join(hello[:3] + len(piece).to_bytes(2) + piece for piece in pieces)
    assert (server_name_in(hello), server_name_in(split)) == (("site.test", hello), ("site.test", split))
    for nameless in (client_hello(None), b"SSH-2.0-client\r\n"):
        with pytest.raises(Refused):
            server_name_in(nameless)


@given(st.integers(0, 200), st.binary(max_size=8))
def test_a_damaged_message_raises_nothing_unexpected(offset, damage):
    def damaged(data):
        return data[: offset % len(data)] + damage + data[offset % len(data) + len(damage) :]

    if parsed := dns.parse_query(damaged(query("site.test"))):
        assert parsed.respond(addresses=[FILTER_ADDRESS])
    with suppress(Refused, EOFError):
        server_name_in(damaged(client_hello("site.test")))
    with suppress(Refused):
        sniffing.RequestReader().feed(damaged(b"GET http://a.org/ HTTP/1.1\r\nHost: a.org:80\r\n\r\n"))


def test_each_request_is_read_until_the_server_switches_protocols():
    requests = sniffing.RequestReader()
    post = b"POST / HTTP/1.1\r\nHost: a.org:80\r\nContent-Length: 9\r\n\r\nHost: b\r\n"
    assert requests.feed(post + b"GET http://c.org/ HTTP/1.1\r\nHo") == ["a.org"]
    assert requests.feed(b"st: A.org\r\n\r\n") == ["a.org", "c.org"]
    upgrade = b"GET / HTTP/1.1\r\nHost: a.org\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"
    requests.feed(upgrade), requests.observe_response(b"HTTP/1.1 200 OK\r\n")
    assert requests.feed(upgrade) == ["a.org"]
    requests.observe_response(b"HTTP/1.1 101 Switching Protocols\r\n")
    assert requests.feed(b"\x81\x00") == []
    for unclear in (b"GET / HTTP/1.0\r\n\r\n", b"GET / HTTP/1.1\r\nHost: a.org\r\nHost: b.org\r\n\r\n"):
        with pytest.raises(Refused):
            sniffing.RequestReader().feed(unclear)


@pytest.mark.parametrize(
    ("name", "address", "is_open"),
    [
        *(("a.org", each, True) for each in ("203.0.113.10", "2001:db8::1", "172.16.0.1")),
        *(("a.org", each, False) for each in ("10.0.0.1", "fd00::1", "::ffff:8.8.8.8", "8.8.8.8")),
        *(("git.corp.test", each, True) for each in ("10.0.0.1", "fd00::1")),
        *(("git.corp.test", each, False) for each in ("127.0.0.1", "::1", "0.0.0.0", "169.254.7.7")),
        *(("git.corp.test", each, False) for each in ("::ffff:127.0.0.1", "10.96.0.1", "172.16.9.1")),
        ("unlisted.corp.test", "10.0.0.1", False),
    ],
)
def test_a_name_opens_a_private_address_only_for_the_operator(name, address, is_open):
    allowed = ("a.org", "git.corp.test", "172.16.0.0/12", "!8.0.0.0/8", "*")
    policy = FilterPolicy("", allowed, ("*.corp.test",), closed_networks=("10.96.0.0/12", "172.16.9.0/24"))
    chosen = []
    with suppress(Refused):
        chosen = policy.choose_addresses(name, ["127.0.0.2", address])
    assert chosen == ([address] if is_open else [])


def test_a_name_that_turns_private_after_its_lookup_opens_nothing(outside):
    async def main():
        egress_filter = filter_for(outside, "site.test")
        async with AsyncExitStack() as opened:
            reader, writer = await connect(egress_filter, opened, 53)
            upstream.write_message(writer, query("site.test"))
            assert (await upstream.read_message(reader)).endswith(socket.inet_aton(FILTER_ADDRESS))
            outside.names["site.test"] = ["10.0.0.1"]
            reader, writer = await connect(egress_filter, opened)
            writer.write(b"GET / HTTP/1.1\r\nHost: site.test\r\n\r\n")
            assert (await reader.read()).endswith(b"refused site.test: private_address\n")

    asyncio.run(main())
    assert outside.connected == []


def test_refusals_and_connections_are_bounded_and_no_refused_name_is_looked_up(outside, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 2)

    async def main():
        egress_filter = filter_for(outside, "site.test")
        for name in [*(f"n{number}.test" for number in range(MAX_REFUSALS + 20)), *["<b>.site.test"] * 3]:
            response = await egress_filter.answer("pod", query(name, record_type=16), FILTER_ADDRESS)
            assert response[3] & 15 == dns.NO_SUCH_NAME
        async with AsyncExitStack() as opened:
            *_, (reader, _) = [await connect(egress_filter, opened) for _ in range(3)]
            with suppress(ConnectionError):
                assert await reader.read() == b""
        assert egress_filter.is_idle
        return egress_filter.refusals.take()

    refusals = asyncio.run(main())
    latest = [(each.name, each.reason, each.count) for each in refusals[-2:]]
    assert latest == [("?b?.site.test", "not_allowed", 3), ("", "too_many_connections", 1)]
    assert (len(refusals), outside.asked) == (MAX_REFUSALS, [])


def test_an_address_has_the_policy_of_the_pod_that_has_it_now(monkeypatch):
    class Policies(dict):
        def set_policy(self, source, policy):
            self[source] = policy and policy.owner_id

    def pod(owner_id):
        ref = PodRef(Owner("session", owner_id, ""))
        return Pod(ref=ref, uid=owner_id, created_at=now, ip="10.1.0.5", grace_s=30, egress=("a.org",))

    def owner_after(*pods, is_resync=False):
        by_address.apply(PodEvent(list(pods), is_resync)), by_address.expire()
        return policies["10.1.0.5"]

    now, by_address = datetime.now(UTC), service.PodsByAddress(policies := Policies())
    old, new = pod("old"), pod("new")
    assert owner_after(old) == owner_after(replace(old, terminating_since=now)) == "old"
    assert owner_after(new) == owner_after(replace(old, terminating_since=now)) == "new"
    assert owner_after(replace(new, phase=Phase.SUCCEEDED)) is None
    assert owner_after(old, replace(old, terminating_since=now - timedelta(seconds=31))) is None
    assert (owner_after(new), owner_after(is_resync=True)) == ("new", None)
    monkeypatch.setattr(service, "MAX_SILENCE_S", -1)
    assert owner_after(new) is None
