"""Defaults that suit common clusters."""

from billing.tiers import Tier
from environments.nodes.checks import describe_misfit
from environments.runtime.nodes import NodeInfo
from kimo.config import builds, name_servers


def test_workloads_may_ask_the_name_servers_that_kimos_own_pod_has(monkeypatch, tmp_path):
    lines = ["search kimo.svc", "nameserver 169.254.20.10", "#nameserver 10.0.0.9", "nameserver 127.0.0.53"]
    (tmp_path / "resolv.conf").write_text("\n".join(lines))
    monkeypatch.setattr(name_servers, "RESOLV_CONF", tmp_path / "resolv.conf")
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert name_servers.networks() == ()
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert name_servers.networks() == ("169.254.20.10/32",)
    monkeypatch.setenv("KIMO_DNS_NETWORKS", "10.0.0.10")
    assert name_servers.networks() == ("10.0.0.10/32",)


def test_a_builder_fits_on_a_node_with_a_disk_of_20_gib(monkeypatch):
    monkeypatch.setenv("KIMO_RUNTIME", "kubernetes")
    # The kubelet keeps a tenth of the disk for eviction, and EKS reserves another GiB.
    node = NodeInfo("small", "uid", problem="", cordoned=False, cpu=1.9, memory_mib=3200, disk_mib=17 * 1024)
    assert describe_misfit("A builder", Tier(*builds.pod_size()), [node]) == ""
