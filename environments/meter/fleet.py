"""For `kimo up` on Kubernetes, where nothing is installed on the nodes: all their meters in one process."""

import logging
import threading
from contextlib import suppress
from functools import partial

from environments.meter.service import Service, Setup
from environments.runtime.kubernetes import kubelet
from environments.runtime.kubernetes.client import Client
from environments.runtime.kubernetes.nodes import KubernetesNodes
from environments.runtime.workloads import RuntimeUnavailable

FIND_NODES_S = 5
ASK_AGAIN_S = 300

log = logging.getLogger(__name__)


def run(setup: Setup, kubeconfig: str, namespace: str, stopping: threading.Event) -> None:
    client, pause_s = Client(kubeconfig), 0
    running: dict[str, Service] = {}
    while not stopping.wait(pause_s):
        with suppress(RuntimeUnavailable):  # The watcher says so.
            if not running and not kubelet.may_proxy(client):
                if pause_s != ASK_AGAIN_S:
                    log.warning("Kimo may not get nodes/proxy, so each node needs a meter of its own.")
                pause_s = ASK_AGAIN_S
                continue
            names = {host.name for host in KubernetesNodes(client).list()}
            for name in {*names, *(path.stem for path in setup.folder.glob("*.log"))} - running.keys():
                see = partial(kubelet.running, kubelet.through_api_server(kubeconfig, name), namespace)
                running[name] = Service(setup, name, see, kubelet.LOOK_S, is_on_node=False).start()
            for name in [name for name in running.keys() - names if running[name].meter.is_empty]:
                running.pop(name).close()
                (setup.folder / f"{name}.log").unlink(missing_ok=True)
        pause_s = FIND_NODES_S
    for service in running.values():
        service.close()
