"""For `kimo doctor`: whether the node answers, and may do all that it does."""

from collections.abc import Iterator
from pathlib import Path

from environments.runtime.local import protocol
from environments.runtime.local.client import Client
from environments.runtime.nodes import Host
from environments.runtime.workloads import Isolation, RuntimeUnavailable
from kimo.core.observability.checks import Check, failed, passed, skipped, warned

START_IT = (
    "Start `kimo up`, or `kimo serve node` with the same KIMO_HOME. "
    "If Kimo runs on Kubernetes, set KIMO_RUNTIME=kubernetes here too."
)


def examine(node_socket: Path) -> Iterator[Check]:
    node = Client(node_socket)
    try:
        host, rights = node.ask(protocol.Describe(), Host), node.ask(protocol.Examine(), protocol.Rights)
    except RuntimeUnavailable as outage:
        yield failed("runtime", outage.message, START_IT)
        yield skipped("permissions", "That needs the node.")
        return
    if host.cordoned:
        yield failed(
            "runtime", "The local node takes no new pods.", f"Run `kimo nodes uncordon {host.name}`."
        )
    else:
        yield passed("runtime", f"The local node, with {host.cpu:g} CPUs and {host.memory_mib} MiB.")
    yield _permissions(rights)


def _permissions(rights: protocol.Rights) -> Check:
    if rights.cannot_write:
        mend = "Free some space, or let Kimo's user write there."
        return failed("permissions", f"The node cannot write its workspaces: {rights.cannot_write}", mend)
    if rights.isolation != Isolation():
        mend = rights.isolation.remedy or "See docs/local.md."
        return warned("permissions", rights.isolation.summary, mend)
    return passed("permissions", "The node can write workspaces, and runs pods in rootless containers.")
