"""Every request here is aimed at a server that the test itself has started."""

import socket

import pytest

from projects.webhooks import guard
from projects.webhooks.models import Webhook
from tests.support.waiting import later


def stub_dns(monkeypatch, name, *addresses):
    real = socket.getaddrinfo

    def getaddrinfo(host, *rest, **options):
        hosts = addresses if host == name else [host]
        return [found for each in hosts for found in real(each, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "scoreboard.test", "[::ffff:127.0.0.1]", "2130706433", "0x7f.1"]
)
def test_loopback_is_not_reached_by_any_name_unless_allowed(api, hook, send_due, settings, monkeypatch, host):
    server, settings.WEBHOOK_ALLOWED_NETWORKS = hook(), ()
    stub_dns(monkeypatch, "scoreboard.test", "127.0.0.1")
    Webhook.objects.update(url=server.url.replace("127.0.0.1", host))
    api.create("projects", name="a"), send_due()
    (delivery,) = server.deliveries()
    assert (server.connections, len(delivery["attempts"]), delivery["state"]) == (0, 1, "pending")
    assert host == "2130706433" or "KIMO_WEBHOOK_ALLOWED_NETWORKS" in delivery["reason"], delivery["reason"]


def test_a_host_name_is_resolved_and_checked_again_for_each_attempt(
    api, hook, send_due, settings, monkeypatch
):
    server = hook(host="127.0.0.1", status=500)
    api.patch(server.path, json={"url": server.url.replace("127.0.0.1", "scoreboard.test")})
    with socket.create_server(("127.0.0.2", server.server_port)) as inner:
        stub_dns(monkeypatch, "scoreboard.test", "127.0.0.2", "127.0.0.1")
        api.create("projects", name="a"), send_due()
        stub_dns(monkeypatch, "scoreboard.test", "127.0.0.2")
        with later(12):
            send_due()
        inner.setblocking(False)
        with pytest.raises(BlockingIOError):
            inner.accept()
    first, second = server.deliveries()[0]["attempts"]
    assert (first["status"], "127.0.0.2 is not a public address" in second["error"]) == (500, True)


@pytest.mark.parametrize("status", [302, 307])
def test_no_redirect_or_proxy_is_followed(api, hook, receiver, send_due, monkeypatch, status):
    elsewhere = receiver()
    monkeypatch.setenv("http_proxy", elsewhere.url), monkeypatch.setenv("no_proxy", "")
    server = hook(status=status, headers={"Location": elsewhere.url})
    api.create("projects", name="a"), send_due()
    assert "redirects are not followed" in server.deliveries()[0]["reason"]
    assert elsewhere.connections == 0


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "10.1.2.3", "100.64.0.1", "169.254.0.1", "172.31.0.1", "192.168.0.1", "224.0.0.1"),
        *("::", "::1", "::10.0.0.1", "fd12::1", "fe80::1%eth0", "fec0::1", "ff02::1"),
        *("::ffff:10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::", "2001::1"),
    ],
)
def test_private_addresses_are_blocked(address):
    """The check only classifies the address, so nothing is sent."""
    with pytest.raises(guard.BlockedAddress):
        guard.check_address(address)


def test_public_addresses_are_allowed_and_settings_can_allow_or_block_networks(settings):
    for address in ("11.0.0.1", "2a00::1", "64:ff9b::11.0.0.1"):
        assert guard.check_address(address) is None
    settings.WEBHOOK_ALLOWED_NETWORKS = ("10.1.0.0/16",)
    settings.KUBERNETES = settings.KUBERNETES | {"cluster_networks": ("11.0.0.0/8",)}
    assert guard.check_address("10.1.2.3") is None
    with pytest.raises(guard.BlockedAddress):
        guard.check_address("11.0.0.1")
