"""Finds the client's IP address behind the gateway and any trusted proxies."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Any

from django.conf import settings
from django.http import HttpRequest


def client_address(request: HttpRequest) -> str:
    return resolve_client_address(
        request.headers.get("X-Forwarded-For") or request.META.get("REMOTE_ADDR", "")
    )


def get_client_address(scope: dict[str, Any]) -> str:
    """Return the client's address as `client_address` does, for a request's ASGI scope."""
    hops = dict(scope["headers"]).get(b"x-forwarded-for", b"").decode("latin-1")
    return resolve_client_address(hops or (scope.get("client") or [""])[0])


def resolve_client_address(hops: str) -> str:
    """Return the client's address, given the value of X-Forwarded-For, or "unknown".

    That is the last hop that is not a trusted proxy: the gateway appends its own peer, and earlier hops may
    be forged. An IPv6 address is returned as its /64, which one subscriber has to itself.
    """
    proxies = [ip_network(each) for each in settings.TRUSTED_PROXIES]
    client = "unknown"
    with suppress(ValueError):
        for hop in reversed(hops.split(",")):
            address = ip_address(hop.strip())
            address = getattr(address, "ipv4_mapped", None) or address
            client = str(address if address.version == 4 else ip_network((int(address), 64), strict=False))
            if not any(address in proxy for proxy in proxies):
                break
    return client
