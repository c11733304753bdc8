"""The network helper's entry point.

A pod with egress has two network namespaces. Its own leads over a veth to a router's, where routing rules
decide what is forwarded to pasta. Rules in the pod's own namespace would not hold: any process can skip
the routing table by binding its socket to an interface.
"""

import marshal
import os
import socket
import sys
from contextlib import suppress

from environments.runtime.local.containers import syscalls
from environments.runtime.local.containers.helper import netlink
from environments.runtime.local.containers.helper.relay import Relay

SIGKILL = 9
POD_INTERFACE, ROUTER_INTERFACE = "eth0", "pod"
SYSCTLS = {
    "net/ipv4/ip_unprivileged_port_start": "0",
    # System V memory that no process has attached could not be counted.
    "kernel/shm_rmid_forced": "1",
}


def main() -> None:
    """Set up a pod's namespaces, relay its ports until standard input closes, then kill the pod.

    The node sends the configuration in `marshal` format. The reply is a line with the descriptor of the
    router's namespace, an error, or nothing if the pod has no router. `network.py` is the other side.
    """
    syscalls.unshare(syscalls.NEW_USER | syscalls.NEW_NET | syscalls.NEW_IPC | syscalls.NEW_UTS)
    print(flush=True)  # The node now maps the user namespace's ids.
    hostname, addresses, rules, listeners = marshal.load(sys.stdin.buffer)
    socket.sethostname(hostname)
    netlink.bring_up("lo")
    for name, value in SYSCTLS.items():
        with suppress(PermissionError):  # Before Linux 5.19, IPC settings are for the host's root only.
            _set_sysctl(name, value)
    try:
        reply = str(_add_router(addresses, rules)) if rules else ""
    except OSError as error:
        reply = f"its router cannot be set up ({error.strerror})"
    if not reply.isdigit():
        netlink.add_address("lo", addresses[0])
    print(reply, flush=True)

    relay = Relay([addresses[0], "127.0.0.1", "::1"])
    for descriptor, port in listeners:
        relay.listen(socket.socket(fileno=descriptor), port)
    try:
        relay.run_until_closed(sys.stdin.fileno())
    finally:
        _kill_pod()


def _add_router(addresses: list[str], rules: list[tuple[str, int, bool]]) -> int:
    """Create the router's namespace, link the pod's to it, and return a descriptor of it."""
    pod = os.open("/proc/self/ns/net", os.O_RDONLY)
    syscalls.unshare(syscalls.NEW_NET)
    try:
        router = os.open("/proc/self/ns/net", os.O_RDONLY)
        netlink.add_veth(ROUTER_INTERFACE, POD_INTERFACE, pod)
        netlink.bring_up("lo")
        netlink.bring_up(ROUTER_INTERFACE)
        for order, rule in enumerate(rules, 1):
            netlink.add_rule(order, ROUTER_INTERFACE, *rule)
        for address in addresses:
            netlink.add_route(ROUTER_INTERFACE, address)
            _set_sysctl(f"net/ipv{6 if ':' in address else 4}/conf/all/forwarding", "1")
    finally:
        syscalls.set_namespace(pod)
    netlink.bring_up(POD_INTERFACE)
    for address in addresses:
        netlink.add_address(POD_INTERFACE, address)
        netlink.add_route(POD_INTERFACE, "::/0" if ":" in address else "0.0.0.0/0")
    return router


def _set_sysctl(name: str, value: str) -> None:
    with open(f"/proc/sys/{name}", "w") as sysctl:
        sysctl.write(value)


def _kill_pod() -> None:
    """Kill every other process of this user namespace, each by its id."""
    own_namespace = os.readlink("/proc/self/ns/user")
    for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()}:
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/user") == own_namespace:
                os.kill(pid, SIGKILL)
