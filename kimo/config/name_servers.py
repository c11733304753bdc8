"""The name servers that workloads with egress may ask, besides kube-system's, and the egress filter."""

import re
from contextlib import suppress
from ipaddress import ip_address, ip_network
from pathlib import Path

from environments.runtime import egress
from kimo import config

RESOLV_CONF = Path("/etc/resolv.conf")


def networks() -> tuple[str, ...]:
    """Return the CIDRs in KIMO_DNS_NETWORKS, or by default those of this pod's own name servers.

    The kubelet gives workloads the same name servers, so that covers a cache on each node. A Kimo outside
    the cluster has no default.
    """
    if config.text("KIMO_DNS_NETWORKS") or config.kubeconfig():
        return config.networks("KIMO_DNS_NETWORKS")
    with suppress(OSError, ValueError):
        addresses = re.findall(r"^nameserver\s+([^\s%]+)", RESOLV_CONF.read_text(), re.MULTILINE)
        return tuple(str(each) for each in map(ip_network, addresses) if not each.is_loopback)
    return ()


def egress_address() -> str:
    """Return the IP address or the host name in KIMO_EGRESS_ADDRESS, or "" if it is unset."""

    def parse(value: str) -> str:
        return value if not value or egress.is_host_name(value) else str(ip_address(value))

    return config.parse_setting("KIMO_EGRESS_ADDRESS", "", parse, "an IP address or a Service's full name")


def private_names() -> tuple[str, ...]:
    """Return the host names and wildcards in KIMO_EGRESS_PRIVATE_NAMES."""

    def parse(word: str) -> str:
        (name,) = egress.parse((egress.normalize(word),)).names
        return name

    return config.parse_list("KIMO_EGRESS_PRIVATE_NAMES", parse, "host names or wildcards")
