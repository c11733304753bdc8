import re
from collections.abc import Generator, Sequence

from environments.runtime.kubernetes.client import Client, accepting, naming_refusals
from environments.runtime.kubernetes.containers import Manifest
from environments.runtime.nodes import Host
from kimo.core.networks import host_and_port

NODES = "/api/v1/nodes"
SUFFIXES = {
    "m": 0.001,
    **{letter: 1000**power for power, letter in enumerate("kMGTPE", 1)},
    **{f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)},
}


class KubernetesNodes:
    def __init__(self, client: Client) -> None:
        self.client = client

    def list(self, name: str = "") -> Sequence[Host]:
        with naming_refusals():
            listing = self.client.items(NODES, fieldSelector=f"metadata.name={name}" if name else "")
        return [read_host(item) for item in listing["items"]]

    def kubelets(self) -> dict[str, str]:
        """The address of each that has one, by its node's name."""
        urls = {}
        for node in self.client.items(NODES)["items"]:
            status = node.get("status", {})
            ip = next(
                (each["address"] for each in status.get("addresses", []) if each["type"] == "InternalIP"), ""
            )
            if ip and (port := status.get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port")):
                urls[node["metadata"]["name"]] = f"https://{host_and_port(ip, port)}"
        return urls

    def cordon(self, host: Host, *, closed: bool) -> None:
        patch = {"metadata": {"uid": host.uid}, "spec": {"unschedulable": closed}}
        with accepting(404, 409, 422):  # It is gone, and its name may be another's.
            self.client.merge(f"{NODES}/{host.name}", patch)

    def retire(self, host: Host) -> None:
        self.cordon(host, closed=True)

    def watch(self) -> Generator[str | None, None, None]:
        known: dict[str, Host | None] = {}
        while True:
            listing = self.client.items(NODES)
            hosts = {host.name: host for host in map(read_host, listing["items"])}
            yield from {*known, *hosts}
            known = dict(hosts)
            with accepting(410):
                for event in self.client.follow(NODES, listing["metadata"]["resourceVersion"]):
                    if event is None:
                        yield None
                        continue
                    name, host = event[0]["metadata"]["name"], None if event[1] else read_host(event[0])
                    if known.get(name) != host:  # Most events are heartbeats.
                        known[name] = host
                        yield name


def read_host(manifest: Manifest) -> Host:
    metadata, status = manifest["metadata"], manifest.get("status", {})
    ready: Manifest = next((each for each in status.get("conditions", []) if each["type"] == "Ready"), {})
    room = status.get("allocatable", {})
    return Host(
        name=metadata["name"],
        uid=metadata["uid"],
        problem="" if ready.get("status") == "True" else ready.get("message") or "It has not reported yet.",
        cordoned=manifest.get("spec", {}).get("unschedulable", False),
        cpu=_quantity(room.get("cpu", "0")),
        memory_mib=int(_quantity(room.get("memory", "0")) / 2**20),
    )


def _quantity(text: str) -> float:
    number = re.sub(r"[A-Za-z]+$", "", text)
    return float(number) * SUFFIXES.get(text.removeprefix(number), 1)
