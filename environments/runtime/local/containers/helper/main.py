"""The network helper's entry point."""

import marshal
import os
import socket
import sys
from contextlib import suppress
from functools import partial

from environments.runtime.local.containers import syscalls
from environments.runtime.local.containers.helper import netlink
from environments.runtime.local.containers.helper.relay import Relay
from environments.runtime.local.containers.helper.router import PodRouter, set_sysctl

SIGKILL = 9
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
    hostname, addresses, rules, listeners, egress_filter = marshal.load(sys.stdin.buffer)
    socket.sethostname(hostname)
    netlink.bring_up("lo")
    for name, value in SYSCTLS.items():
        with suppress(PermissionError):  # Before Linux 5.19, IPC settings are for the host's root only.
            set_sysctl(name, value)
    relay, router, reply = Relay([addresses[0], "127.0.0.1", "::1"]), None, ""
    try:
        if rules:
            router = PodRouter(addresses, rules)
            reply = str(router.descriptor)
        if router and egress_filter:
            name_server, path, descriptor = egress_filter
            router.relay_to_filter(relay, name_server, path, socket.socket(fileno=descriptor))
    except OSError as error:
        reply = f"its router cannot be set up ({error.strerror})"
    if not router:
        netlink.add_address("lo", addresses[0])
    print(reply, flush=True)

    for descriptor, port in listeners:
        relay.listen(socket.socket(fileno=descriptor), port)
    try:
        relay.run_until_closed(sys.stdin.fileno(), partial(_read_rules, router))
    finally:
        _kill_pod()


def _read_rules(router: PodRouter | None) -> bool:
    """Put the node's next rules in force and reply, or return False if there are no more.

    An error ends the helper, and with it the pod, which must not go on with rules that it should have lost.
    """
    try:
        rules = marshal.load(sys.stdin.buffer)
    except EOFError:
        return False
    if router:
        router.replace_rules(rules)
    print(flush=True)
    return True


def _kill_pod() -> None:
    """Kill every other process of this user namespace, each by its id."""
    own_namespace = os.readlink("/proc/self/ns/user")
    for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - {os.getpid()}:
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/user") == own_namespace:
                os.kill(pid, SIGKILL)
