"""Egress by host name, from a pod under a real kubelet to the filter of a `kimo up` beside the node.

The node enforces no NetworkPolicies, so this shows the pod's DNS and the filter, and not the closed network.
"""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support import cluster_tests
from tests.support.egress import Site, check_outcomes, summarize
from tests.support.stack import Stack
from tests.support.waiting import eventually

FILTER, PUBLIC, PRIVATE = "10.200.0.53", "203.0.113.10", "192.168.7.7"
HOSTS = f"127.0.0.1 localhost\n{PUBLIC} site.test\n{PRIVATE} intranet.test git.corp.test\n"


@pytest.fixture
def filtered(cluster, tmp_path):
    """Yield a `kimo up` with a filter, which alone knows the names of two sites in the tests' own network."""
    with ExitStack() as running:
        for address in (
            FILTER,
            PUBLIC,
            PRIVATE,
        ):  # A local route, since the filter refuses its own addresses.
            route = ("local", address, "dev", "lo")
            subprocess.run(["ip", "route", "add", *route], check=True)
            running.callback(subprocess.run, ["ip", "route", "delete", *route])
        for site in (Site((PUBLIC, 80)), Site((PUBLIC, 443), tmp_path), Site((PRIVATE, 80))):
            running.enter_context(site)
        (tmp_path / "hosts").write_text(HOSTS)
        with_hosts = ("unshare", "--mount", "sh", "-ec", 'mount --bind "$0" /etc/hosts; exec "$@"')
        command = (*with_hosts, tmp_path / "hosts", sys.executable, "-m", "kimo", "up")
        running.callback((namespace := cluster.namespace()).delete)
        settings = {"KIMO_EGRESS_ADDRESS": FILTER, "KIMO_EGRESS_PRIVATE_NAMES": "*.corp.test"}
        stack = running.enter_context(Stack(tmp_path, command, **namespace.settings() | settings))
        stack.namespace = namespace
        for demo in stack.api.all("environments"):  # The node has two slow processors.
            stack.api.delete(f"environments/{demo['id']}")
        cluster_tests.wait_for_results(stack)
        yield stack


def test_a_pod_is_known_by_its_address_and_reaches_only_the_listed_names(filtered):
    session = filtered.session({"egress": ["site.test", "intranet.test", "git.corp.test"]})
    assert session.output("grep nameserver /etc/resolv.conf") == f"nameserver {FILTER}\n"
    check_outcomes(
        session.output,
        {
            "get:site.test": "hello site.test",
            "tls:site.test": "hello site.test",
            "get:git.corp.test": "hello git.corp.test",
            "get:intranet.test": "unknown",
            "dns:secret.test": "unknown",
            "tls:site.test:hidden.test": "cut",
        },
    )
    expected = {("intranet.test", 53, "private_address"), ("secret.test", 53, "not_allowed")}
    expected.add(("hidden.test", 443, "not_allowed"))
    eventually(lambda: summarize(filtered.api.all(f"{session.path}/refusals")) >= expected)
    assert not filtered.crashes()
