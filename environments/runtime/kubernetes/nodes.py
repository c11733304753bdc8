import re
from collections.abc import Generator, Sequence

from environments.runtime.kubernetes.client import KubernetesClient, classify_errors, ignore_status
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.nodes import NodeInfo
from kimo.core.networks import host_and_port

NODES = "/api/v1/nodes"
QUANTITY_SUFFIXES = {
    "m": 0.001,
    **{letter: 1000**power for power, letter in enumerate("kMGTPE", 1)},
    **{f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)},
}


class KubernetesNodes:
    def __init__(self, client: KubernetesClient) -> None:
        self.client = client

    def list(self, name: str = "") -> Sequence[NodeInfo]:
        with classify_errors():
            listing = self.client.list_objects(NODES, fieldSelector=f"metadata.name={name}" if name else "")
        return [read_node(item) for item in listing["items"]]

    def kubelet_urls(self) -> dict[str, str]:
        """Return the URL of each node's kubelet, by node name. A node with no address is left out."""
        urls = {}
        for node in self.client.list_objects(NODES)["items"]:
            status = node.get("status", {})
            ips = (each["address"] for each in status.get("addresses", []) if each["type"] == "InternalIP")
            ip = next(ips, "")
            if ip and (port := status.get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port")):
                urls[node["metadata"]["name"]] = f"https://{host_and_port(ip, port)}"
        return urls

    def cordon(self, host: NodeInfo, *, cordoned: bool) -> None:
        patch = {"metadata": {"uid": host.uid}, "spec": {"unschedulable": cordoned}}
        with ignore_status(404, 409, 422):  # The node is gone, or another has its name.
            self.client.merge_patch(f"{NODES}/{host.name}", patch)

    def retire(self, host: NodeInfo) -> None:
        self.cordon(host, cordoned=True)

    def watch(self) -> Generator[str | None, None, None]:
        """Yield every node's name, then that of each node that changes, with None as a keep-alive."""
        known: dict[str, NodeInfo | None] = {}
        while True:
            listing = self.client.list_objects(NODES)
            nodes = {node.name: node for node in map(read_node, listing["items"])}
            yield from {*known, *nodes}
            known = dict(nodes)
            with ignore_status(410):  # The version has expired, so list again.
                for event in self.client.watch(NODES, listing["metadata"]["resourceVersion"]):
                    if event is None:
                        yield None
                        continue
                    item, is_deleted = event
                    name, node = item["metadata"]["name"], None if is_deleted else read_node(item)
                    if known.get(name) != node:  # Most events are heartbeats.
                        known[name] = node
                        yield name


def read_node(manifest: Manifest) -> NodeInfo:
    metadata, status = manifest["metadata"], manifest.get("status", {})
    ready: Manifest = next((each for each in status.get("conditions", []) if each["type"] == "Ready"), {})
    allocatable = status.get("allocatable", {})
    disk = allocatable.get("ephemeral-storage")
    return NodeInfo(
        name=metadata["name"],
        uid=metadata["uid"],
        problem="" if ready.get("status") == "True" else ready.get("message") or "It has not reported yet.",
        cordoned=manifest.get("spec", {}).get("unschedulable", False),
        cpu=_parse_quantity(allocatable.get("cpu", "0")),
        memory_mib=int(_parse_quantity(allocatable.get("memory", "0")) / 2**20),
        disk_mib=int(_parse_quantity(disk) / 2**20) if disk else None,
        kernel=status.get("nodeInfo", {}).get("kernelVersion", ""),
    )


def _parse_quantity(text: str) -> float:
    """Return the value of a Kubernetes quantity, such as 500m or 2Gi."""
    number = re.sub(r"[A-Za-z]+$", "", text)
    return float(number) * QUANTITY_SUFFIXES.get(text.removeprefix(number), 1)
