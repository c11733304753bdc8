"""The checks of `kimo doctor` on the local runtime: the node answers, writes, and isolates pods."""

from collections.abc import Iterator
from pathlib import Path

from environments.runtime.local import protocol
from environments.runtime.local.client import NodeClient
from environments.runtime.nodes import NodeInfo
from environments.runtime.workloads import Isolation, RuntimeUnavailable
from kimo.core.observability.checks import Check, failed, passed, skipped, warned

START_NODE = (
    "Start `kimo up`, or `kimo serve node` with the same KIMO_HOME. "
    "If Kimo runs on Kubernetes, set KIMO_RUNTIME=kubernetes here too."
)


def check_node(node_socket: Path) -> Iterator[Check]:
    """Yield the checks `runtime` and `permissions`, from what the node at that socket says of itself."""
    node = NodeClient(node_socket)
    try:
        info = node.call(protocol.Describe(), NodeInfo)
        diagnosis = node.call(protocol.Diagnose(), protocol.NodeDiagnosis)
    except RuntimeUnavailable as outage:
        yield failed("runtime", outage.message, START_NODE)
        yield skipped("permissions", "That needs the node.")
        return
    if info.cordoned:
        yield failed("runtime", "The local node is cordoned.", f"Run `kimo nodes uncordon {info.name}`.")
    else:
        yield passed("runtime", f"The local node, with {info.cpu:g} CPUs and {info.memory_mib} MiB.")
    yield _check_permissions(diagnosis)


def _check_permissions(diagnosis: protocol.NodeDiagnosis) -> Check:
    """Return a failure if the node cannot write workspaces, or a warning if its isolation falls short."""
    if diagnosis.write_error:
        fix = "Free some space, or let Kimo's user write there."
        return failed("permissions", f"The node cannot write its workspaces: {diagnosis.write_error}", fix)
    if diagnosis.isolation != Isolation():
        fix = diagnosis.isolation.fix or "See docs/operations/local-runtime.md."
        return warned("permissions", diagnosis.isolation.summary, fix)
    return passed("permissions", "The node can write workspaces, and runs pods in rootless containers.")
