"""The name servers that workloads with egress may ask, besides the pods in kube-system."""

import re
from contextlib import suppress
from ipaddress import ip_network
from pathlib import Path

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
