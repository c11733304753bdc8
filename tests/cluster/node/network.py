"""Connections from one pod to another, as NetworkPolicies allow them.

A pod's network namespace has only a loopback. For each `address:port` of another pod that its commands name,
its first process listens there, and relays the bytes to this node. A pod's first name server, if it is on
this machine's loopback, is reached in the same way, for DNS, HTTP and TLS. No other address can be reached.
"""

import asyncio
import ipaddress
import json
import os
import re
import socket
import sys
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from tests.cluster.node.relay import copy

POD_ADDRESS = re.compile(r"\b(127\.1\.\d+\.\d+):(\d+)\b")
WAY_OUT, TO_NAME_SERVER = "out", "dns"


async def open_way_out(pod):
    """Let the pod connect to the addresses that it names, and to its name server. Returns what to close."""
    words = (word for container in pod.spec["containers"] for word in container.get("command", []))
    opened = ExitStack()
    if addresses := set(POD_ADDRESS.findall(" ".join(words))):
        opened.callback((await _serve(pod, WAY_OUT, _forward)).close)
    for ip, port in addresses:
        request = {"listen": [ip, int(port)], "folder": str(pod.folder), "socket": WAY_OUT}
        (await _ask(pod.folder, request))[1].close()
    if servers := pod.spec.get("dnsConfig", {}).get("nameservers"):
        (pod.folder / "resolv.conf").write_text("".join(f"nameserver {each}\n" for each in servers))
        if ipaddress.ip_address(servers[0]).is_loopback:
            opened.callback((await _serve(pod, TO_NAME_SERVER, _forward_to_name_server)).close)
            opened.callback((await _listen_for_name_server(pod, servers[0])).stdin.close)
    return opened


def dns_options(pod):
    """Return bwrap's options that give a container its pod's own name servers, if that has any."""
    path = pod.folder / "resolv.conf"
    return ["--ro-bind", str(path), "/etc/resolv.conf"] if "dnsConfig" in pod.spec else []


async def _serve(pod, name, handle):
    """Return a server on the Unix socket of that name in the pod's folder."""
    folder = os.open(pod.folder, os.O_RDONLY)  # The folder's real path is too long for a socket address.
    try:
        return await asyncio.start_unix_server(partial(handle, pod), f"/proc/self/fd/{folder}/{name}")
    finally:
        os.close(folder)


async def _listen_for_name_server(pod, ip):
    """Start and return the process that listens at the name server's address in the pod's network."""
    with suppress(OSError):  # Its refusal shows that the pod's first process runs.
        await pod.sandbox.connect(0)
    inside = pod.sandbox.root.children()[0].pid
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-IS", Path(__file__).with_name("name_server_relay.py"), str(inside), ip),
        TO_NAME_SERVER,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        cwd=pod.folder,
    )
    assert await process.stdout.readline()
    return process


async def _forward_to_name_server(pod, reader, writer):
    """Pass a connection or a datagram on from the pod's own address, if the pod's policies allow it."""
    with closing(writer), suppress(OSError, EOFError):
        ip, port, protocol = json.loads(await reader.readline())
        server = {"metadata": {"namespace": "default"}, "status": {"podIP": ip}}  # It is no pod.
        is_enforced = pod.node.policies != "ignore"
        if is_enforced and not await _allows(pod.node.api, pod.manifest, "Egress", server, port, protocol):
            return
        if protocol == "UDP":
            with socket.socket(type=socket.SOCK_DGRAM) as client:
                client.setblocking(False)
                client.bind((pod.ip, 0))
                client.sendto(await reader.read(), (ip, port))
                writer.write(await asyncio.wait_for(asyncio.get_running_loop().sock_recv(client, 2**16), 10))
            return
        outer_reader, outer_writer = await asyncio.open_connection(ip, port, local_addr=(pod.ip, 0))
        with closing(outer_writer):
            outward = asyncio.create_task(copy(reader, outer_writer))
            await copy(outer_reader, writer)
            outward.cancel()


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


async def _allows(api, pod, direction, peer, port, protocol="TCP"):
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
        has_port = not ports or any(_covers(each, port, protocol) for each in ports)
        return has_port and (
            not peers or any(_names(each, peer, peer_namespace, namespace) for each in peers)
        )

    return not policies or any(matches(rule) for each in policies for rule in each.get(direction.lower(), []))


def _covers(entry, port, protocol):
    first = entry.get("port", port)
    return entry["protocol"] == protocol and first <= port <= entry.get("endPort", first)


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
