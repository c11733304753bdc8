"""Connections from one pod to another, as NetworkPolicies allow them.

A pod's network namespace has only a loopback. For each `address:port` of another pod that its commands name,
its first process listens there, and relays the bytes to this node. No other address can be reached.
"""

import asyncio
import ipaddress
import json
import os
import re
from contextlib import closing, suppress

from tests.cluster.node.relay import copy

POD_ADDRESS = re.compile(r"\b(127\.1\.\d+\.\d+):(\d+)\b")
WAY_OUT = "out"


async def open_way_out(pod):
    """Let the pod connect to the addresses that it names. Returns the server to close, or None."""
    words = (word for container in pod.spec["containers"] for word in container.get("command", []))
    if not (addresses := set(POD_ADDRESS.findall(" ".join(words)))):
        return None
    folder = os.open(pod.folder, os.O_RDONLY)  # The folder's real path is too long for a socket address.
    try:
        path = f"/proc/self/fd/{folder}/{WAY_OUT}"
        server = await asyncio.start_unix_server(lambda *streams: _forward(pod, *streams), path)
    finally:
        os.close(folder)
    for ip, port in addresses:
        request = {"listen": [ip, int(port)], "folder": str(pod.folder), "socket": WAY_OUT}
        (await _ask(pod.folder, request))[1].close()
    return server


async def _forward(pod, reader, writer):
    """Join a connection from the pod to the pod that has the address, or close it."""
    node = pod.node
    with closing(writer), suppress(OSError):
        ip, port = json.loads(await reader.readline())
        running = f"status.podIP={ip},status.phase=Running"
        for target in (await node.api.call("GET", "/api/v1/pods", fieldSelector=running))["items"]:
            source = pod.manifest | {"status": {"podIP": pod.ip}}
            if node.policies == "ignore" or await is_allowed(node.api, source, target, port):
                folder = node.cluster / "nodes" / target["spec"]["nodeName"] / target["metadata"]["uid"]
                inner_reader, inner_writer = await _ask(folder, [ip, port])
                with closing(inner_writer):
                    inward = asyncio.create_task(copy(reader, inner_writer))
                    await copy(inner_reader, writer)
                    inward.cancel()


async def _ask(pod_folder, request):
    """Send a request to the first process of a pod on any node, and return the connection once it answers."""
    folder = os.open(pod_folder, os.O_RDONLY)
    try:
        reader, writer = await asyncio.open_unix_connection(f"/proc/self/fd/{folder}/first")
    finally:
        os.close(folder)
    writer.write(json.dumps(request).encode() + b"\n")
    if not await reader.readline():
        writer.close()
        raise ConnectionRefusedError
    return reader, writer


async def is_allowed(api, source, target, port):
    """Return whether the policies of both pods allow a TCP connection from one to that port of the other."""
    return await _allows(api, source, "Egress", target, port) and await _allows(
        api, target, "Ingress", source, port
    )


async def _allows(api, pod, direction, peer, port):
    """Return whether no policy isolates the pod in that direction, or one allows the peer and the port."""
    namespace = pod["metadata"]["namespace"]
    listing = await api.call("GET", f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies")
    policies = [
        each["spec"]
        for each in listing["items"]
        if direction in each["spec"]["policyTypes"] and _selects(each["spec"].get("podSelector", {}), pod)
    ]
    peer_namespace = await api.call("GET", f"/api/v1/namespaces/{peer['metadata']['namespace']}")

    def matches(rule):
        ports, peers = rule.get("ports"), rule.get("to" if direction == "Egress" else "from")
        has_port = not ports or any(_covers(each, port) for each in ports)
        return has_port and (
            not peers or any(_names(each, peer, peer_namespace, namespace) for each in peers)
        )

    return not policies or any(matches(rule) for each in policies for rule in each.get(direction.lower(), []))


def _covers(entry, port):
    first = entry.get("port", port)
    return entry["protocol"] == "TCP" and first <= port <= entry.get("endPort", first)


def _names(entry, peer, peer_namespace, namespace):
    """Return whether an entry of a rule's `from` or `to`, in a policy of `namespace`, stands for the peer."""
    if block := entry.get("ipBlock"):
        ip = ipaddress.ip_address(peer["status"]["podIP"])
        is_excepted = any(ip in ipaddress.ip_network(each) for each in block.get("except", []))
        return ip in ipaddress.ip_network(block["cidr"]) and not is_excepted
    if "namespaceSelector" in entry:
        is_there = _selects(entry["namespaceSelector"], peer_namespace)
    else:
        is_there = peer["metadata"]["namespace"] == namespace
    return is_there and _selects(entry.get("podSelector", {}), peer)


def _selects(selector, item):
    labels = item["metadata"].get("labels", {})

    def holds(key, operator, values=()):
        is_met = key in labels if operator.endswith(("Exists", "Exist")) else labels.get(key) in values
        return is_met == (operator in ("In", "Exists"))

    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(holds(**each) for each in selector.get("matchExpressions", []))
