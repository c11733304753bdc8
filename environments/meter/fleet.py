"""Runs meters on Kubernetes: that of one node, or those of all nodes in one process, for `kimo up`."""

import threading
from collections.abc import Callable
from contextlib import suppress

from environments.meter.kubelet_poller import KubeletPoller
from environments.meter.service import MeterConfig, MeterService
from environments.runtime.kubernetes.kubelet import Kubelet
from environments.runtime.kubernetes.nodes import KubernetesNodes
from environments.runtime.workloads import RuntimeUnavailable

LIST_NODES_INTERVAL_S = 5


def start_meter(config: MeterConfig, node: str, kubelet: Kubelet, *, is_on_node: bool) -> MeterService:
    """Start and return a meter that polls the node's kubelet."""
    poller = KubeletPoller(kubelet)
    return MeterService(
        config,
        node,
        poller.list_running,
        poller.get_poll_s,
        sample_usage=kubelet.sample_usage,
        is_on_node=is_on_node,
    ).start()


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
                meters[name] = kubelet, start_meter(config, name, kubelet, is_on_node=False)
            for name, (kubelet, service) in list(meters.items()):
                kubelet.url = urls.get(name, "")
                if not kubelet.url and service.meter.is_empty:
                    del meters[name]
                    service.close()
                    (config.folder / f"{name}.log").unlink(missing_ok=True)
        stopping.wait(LIST_NODES_INTERVAL_S)
    for _, service in meters.values():
        service.close()
