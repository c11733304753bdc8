"""For `kimo up` on Kubernetes, where nothing is installed on the nodes: all their meters in one process."""

import threading
from collections.abc import Callable
from contextlib import suppress

from environments.meter.service import Service, Setup
from environments.runtime.kubernetes.kubelet import LOOK_S, Kubelet
from environments.runtime.kubernetes.nodes import KubernetesNodes
from environments.runtime.workloads import RuntimeUnavailable

FIND_NODES_S = 5


def run(
    setup: Setup, nodes: KubernetesNodes, kubelet_at: Callable[[str], Kubelet], stopping: threading.Event
) -> None:
    """The meter of a node that has left stays until it has delivered its log."""
    meters: dict[str, tuple[Kubelet, Service]] = {}
    while not stopping.is_set():
        with suppress(RuntimeUnavailable):  # The watcher says so.
            urls = nodes.kubelets()
            for name in {*urls, *(path.stem for path in setup.folder.glob("*.log"))} - meters.keys():
                kubelet = kubelet_at(urls.get(name, ""))
                meters[name] = (
                    kubelet,
                    Service(setup, name, kubelet.running, LOOK_S, is_on_node=False).start(),
                )
            for name, (kubelet, service) in list(meters.items()):
                kubelet.url = urls.get(name, "")
                if not kubelet.url and service.meter.is_empty:
                    meters.pop(name)[1].close()
                    (setup.folder / f"{name}.log").unlink(missing_ok=True)
        stopping.wait(FIND_NODES_S)
    for _, service in meters.values():
        service.close()
