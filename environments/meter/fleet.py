"""Runs the meters of all nodes in one process, for `kimo up` on Kubernetes, which installs none on them."""

import threading
from collections.abc import Callable
from contextlib import suppress

from environments.meter.service import MeterConfig, MeterService
from environments.runtime.kubernetes.kubelet import POLL_S, Kubelet
from environments.runtime.kubernetes.nodes import KubernetesNodes
from environments.runtime.workloads import RuntimeUnavailable

LIST_NODES_INTERVAL_S = 5


def run(
    config: MeterConfig,
    nodes: KubernetesNodes,
    make_kubelet: Callable[[str], Kubelet],
    stopping: threading.Event,
) -> None:
    """Run a meter for each node until `stopping`. A removed node keeps its meter until all is reported."""
    meters: dict[str, tuple[Kubelet, MeterService]] = {}
    while not stopping.is_set():
        with suppress(RuntimeUnavailable):  # The watcher logs the outage.
            urls = nodes.kubelet_urls()
            for name in {*urls, *(path.stem for path in config.folder.glob("*.log"))} - meters.keys():
                kubelet = make_kubelet(urls.get(name, ""))
                service = MeterService(
                    config,
                    name,
                    kubelet.list_running,
                    POLL_S,
                    sample_usage=kubelet.sample_usage,
                    is_on_node=False,
                )
                meters[name] = kubelet, service.start()
            for name, (kubelet, service) in list(meters.items()):
                kubelet.url = urls.get(name, "")
                if not kubelet.url and service.meter.is_empty:
                    del meters[name]
                    service.close()
                    (config.folder / f"{name}.log").unlink(missing_ok=True)
        stopping.wait(LIST_NODES_INTERVAL_S)
    for _, service in meters.values():
        service.close()
