"""The helper pods of the cluster tests."""

from pathlib import Path

from django.conf import settings
from msgspec.structs import replace

from environments.runtime import current, storage
from environments.runtime.spec import BUILDER, Limits, Owner, PodPort, PodRef, PodSpec
from kimo.core.networks import host_and_port

KIND = "cluster-test"
LIMITS = Limits(cpu=0.1, memory_mib=128, disk_mib=64)
# Both pods' policies allow the first port. The server's forbids the next, and the client's the last.
CONTROL_PORT, INGRESS_PORT, EGRESS_PORT = 8081, 8082, 8083
NETWORK_TIMEOUT_S = 60
# The helper image need have no more than a shell, so this runs in the guest's, which has Python.
POLICY_PROBE = ("python3", "-IS", "-c", Path(__file__).with_name("policy_probe.py").read_text())
WRITE = """set -eu
file=".kimo-$1"
trap 'rm -f "$file"' EXIT
echo kimo >"$file" && sync "$file" && [ "$(cat "$file")" = kimo ] || exit 1
[ "$(id -u)" != 0 ] || chown 1234 "$file"
uname -r
[ ! -e /proc/self/uid_map ] || cat /proc/self/uid_map
echo end
"""


def server(run_id: str) -> PodSpec:
    """Return the pod that listens on all three ports, and whose policy admits other pods to two of them."""
    ports = PodPort("control", CONTROL_PORT, public=True), PodPort("egress", EGRESS_PORT, public=True)
    # The control port opens last, so that an answer there proves that the others are open.
    command = (*POLICY_PROBE, "serve", INGRESS_PORT, EGRESS_PORT, CONTROL_PORT)
    return replace(_pod(run_id, "server", settings.GUEST_IMAGE, command), ports=ports)


def client(run_id: str, server_ip: str, grace_s: int) -> PodSpec:
    """Return the pod that tries the server's ports. It prints a verdict, or fails if it cannot reach one."""
    addresses = (host_and_port(server_ip, port) for port in (CONTROL_PORT, INGRESS_PORT, EGRESS_PORT))
    command = (*POLICY_PROBE, "connect", *addresses, grace_s, grace_s + NETWORK_TIMEOUT_S)
    pod = _pod(run_id, "client", settings.GUEST_IMAGE, command)
    return replace(pod, sibling_ports=(CONTROL_PORT, INGRESS_PORT))


def writer(run_id: str) -> PodSpec:
    """Return the pod that writes a file, to any shared claim, and prints its kernel and its uid_map."""
    pod = _pod(run_id, "writer", settings.HELPER_IMAGE, ("sh", "-c", WRITE, "sh", run_id))
    return replace(pod, mounts=(storage.STORE,)) if current.has_shared_volume() else replace(pod, scratch={})


def root_writer(run_id: str) -> PodSpec:
    """Return the same pod as root, with users of its own. It also gives its file to another user."""
    pod = writer(run_id)
    return replace(pod, ref=replace(pod.ref, role="root"), own_users=True, user=0)


def builder(run_id: str) -> PodSpec:
    """Return the pod that prints its kernel. Its role gives it the builders' namespace and RuntimeClass."""
    return _pod(run_id, BUILDER, settings.HELPER_IMAGE, ("sh", "-c", "uname -r && echo end"))


def _pod(run_id: str, role: str, image: str, command: tuple[object, ...]) -> PodSpec:
    return PodSpec(
        ref=PodRef(Owner(KIND, run_id, ""), role),
        image=image,
        command=tuple(map(str, command)),
        limits=LIMITS,
        own_users=False,
        is_helper=True,
        restart=False,
        grace_s=1,
    )
