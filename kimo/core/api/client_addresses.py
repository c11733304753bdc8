"""Where a request comes from."""

from contextlib import suppress
from ipaddress import ip_address, ip_network

from django.conf import settings
from django.http import HttpRequest


def client_address(request: HttpRequest) -> str:
    return address_among(request.headers.get("X-Forwarded-For") or request.META.get("REMOTE_ADDR", ""))


def address_among(hops: str) -> str:
    """The gateway adds its peer to X-Forwarded-For. What is before that, only a trusted proxy can say."""
    proxies = [ip_network(each) for each in settings.TRUSTED_PROXIES]
    client = "unknown"
    with suppress(ValueError):
        for hop in reversed(hops.split(",")):
            address = ip_address(hop.strip())
            address = getattr(address, "ipv4_mapped", None) or address
            # One subscriber has a whole /64.
            client = str(address if address.version == 4 else ip_network((int(address), 64), strict=False))
            if not any(address in proxy for proxy in proxies):
                break
    return client
