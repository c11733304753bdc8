"""The parts of a pod's manifests that carry out its egress, and the address of Kimo's egress filter."""

import socket
import time
from contextlib import suppress
from ipaddress import ip_network
from typing import Any

import msgspec
from msgspec import Struct

from environments.runtime import egress
from environments.runtime.egress import DNS_PORT, HTTP_PORT, TLS_PORT, Egress
from environments.runtime.spec import PodSpec
from environments.runtime.workloads import NeedsOperator

ANNOTATION = "kimo.dev/egress"
FORMAT = 1
FILTER_LABELS = {"app.kubernetes.io/name": "kimo", "app.kubernetes.io/component": "egress"}
FILTER_PORTS = (
    {"port": DNS_PORT, "protocol": "UDP"},
    *({"port": port, "protocol": "TCP"} for port in (DNS_PORT, HTTP_PORT, TLS_PORT)),
)
ADDRESS_CACHE_S = 60
MAX_NAME_SERVERS = 3


class StoredEgress(Struct):
    format: int
    egress: Egress


class FilterAddress:
    """Finds the address at which pods reach the filter, which may be given as the name of its Service."""

    def __init__(self, host: str) -> None:
        self._host, self._address, self._expires_at = host, "", 0.0

    def get(self) -> str:
        """Return the address, or "" if there is no filter. Raises NeedsOperator if it has never resolved."""
        if self._host and time.monotonic() > self._expires_at:
            with suppress(OSError):
                self._address = str(socket.getaddrinfo(self._host, None, type=socket.SOCK_STREAM)[0][4][0])
            if not self._address:
                raise NeedsOperator(f"KIMO_EGRESS_ADDRESS, {self._host}, does not resolve.")
            self._expires_at = time.monotonic() + ADDRESS_CACHE_S
        return self._address


def uses_filter(spec: PodSpec) -> bool:
    """Return whether the filter must be the pod's name server, since it has host names or may get some."""
    return bool(egress.parse(spec.egress).names) or egress.parse(spec.egress_limit).has_dns


def is_annotated(spec: PodSpec) -> bool:
    """Return whether the pod's egress is in an annotation, for the filter and the reconciler to read."""
    return bool(spec.egress_limit) or uses_filter(spec)


def encode(allowed: Egress) -> str:
    return msgspec.json.encode(StoredEgress(FORMAT, allowed)).decode()


def read(annotations: dict[str, str]) -> Egress | None:
    """Return the egress in a pod's annotations, or None if it has none that this release can read."""
    with suppress(msgspec.DecodeError):
        stored = msgspec.json.decode(annotations.get(ANNOTATION, ""), type=StoredEgress)
        return stored.egress if stored.format == FORMAT else None
    return None


def dns_fields(spec: PodSpec, filter_address: str, dns_networks: tuple[str, ...]) -> dict[str, Any]:
    """Return the fields of a pod that make the filter its name server, or none if it needs no filter.

    The cluster's name servers follow, for when the filter is down. Only an open policy lets a pod reach them.
    """
    if not (filter_address and uses_filter(spec)):
        return {}
    may_be_open = egress.parse(spec.egress).is_open or egress.parse(spec.egress_limit).is_open
    networks = map(ip_network, dns_networks if may_be_open else ())
    servers = [filter_address, *(str(each.network_address) for each in networks if each.num_addresses == 1)]
    return {"dnsPolicy": "None", "dnsConfig": {"nameservers": servers[:MAX_NAME_SERVERS]}}
