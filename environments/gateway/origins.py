"""Tells which workload a host belongs to, and whether a request comes from a page of that same workload.

To a browser all workloads are one site, so SameSite cookies do not keep one's page from calling another.
"""

from functools import lru_cache

from django.conf import settings

from environments.gateway import targets
from environments.gateway.request import Request
from environments.workloads import addresses, hosts


@lru_cache(4096)
def parse_label(host: bytes) -> str | None:
    """Return the route cache's key for a Host header, or None if the host is not a workload's."""
    name = host.decode().lower().partition(":")[0].rstrip(".")
    label, _, domain = name.partition(".")
    if hosts.strip_service_port(label):
        return None
    if workload_host := hosts.strip_port_number(label):
        label = targets.ANY_PORT + addresses.PORT_SEPARATOR + workload_host
    return label if domain == settings.DOMAIN and name != settings.PUBLIC_URL.hostname else None


def is_from_own_page(request: Request) -> bool:
    """Return whether the request's Origin, or with none its Referer, is a port of the requested workload."""
    if request.header(b"sec-fetch-site") == "same-origin":
        return True
    return _identify(_get_source_host(request)) == _identify(request.host)


def is_from_foreign_page(request: Request) -> bool:
    """Return whether another page has made the request, other than by a link that the visitor follows."""
    is_embedded = request.header(b"sec-fetch-site").endswith("-site") and (
        request.header(b"sec-fetch-mode") != "navigate" or _is_framed_by_workload(request)
    )
    return bool(is_embedded or request.header(b"origin")) and not is_from_own_page(request)


def _is_framed_by_workload(request: Request) -> bool:
    """Return whether the request is for a frame in a workload's page, or in a page that hides its address."""
    if request.header(b"sec-fetch-dest") in ("", "document"):
        return False
    host = _get_source_host(request)
    return not host or parse_label(host) is not None


def _get_source_host(request: Request) -> bytes:
    source = request.header(b"origin") or request.header(b"referer")
    return source.partition("://")[2].partition("/")[0].encode("ascii", "replace")


def _identify(host: bytes) -> tuple[str | None, bytes]:
    """Return the host of the workload that a Host header names, without any port's name, and the TCP port."""
    label = parse_label(host)
    return label and label.rpartition(addresses.PORT_SEPARATOR)[2], host.partition(b":")[2]
