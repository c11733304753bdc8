"""Meters for a Kimo on Kubernetes, whose own may not reach the nodes. On the local runtime there is one."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager

from kimo.core.orphans import die_with_parent
from tests.support.api import Node
from tests.support.waiting import eventually


@contextmanager
def metered(stack, folder, *, on_node=True):
    """With `on_node`, as the DaemonSet runs it: with only the meter's token. Otherwise as `kimo up` does."""
    if not stack.namespace:
        yield stack.home.path / "meter" / "local.log"
        return
    cluster, kimo = stack.namespace.cluster, [sys.executable, "-m", "kimo"]
    token = subprocess.check_output([*kimo, "manage", "metertoken"], env=stack.environ, text=True)
    settings = {"KIMO_METER_URL": stack.origin, "KIMO_METER_TOKEN": token, "KIMO_HOME": str(folder / "home")}
    settings |= {"KIMO_NAMESPACE": stack.namespace.name, "KUBECONFIG": str(cluster.kubeconfig)}
    if on_node:
        port = json.loads(cluster.kubectl("get", "node", "node-1", "-ojson"))["status"]["daemonEndpoints"]
        (folder / "token").write_text(stack.namespace.token)
        settings |= {
            "KIMO_NODE_NAME": "node-1",
            "KIMO_KUBELET_URL": f"https://127.0.0.1:{port['kubeletEndpoint']['Port']}",
            "KIMO_KUBELET_CA": str(cluster.folder / "api.crt"),
            "KIMO_KUBELET_TOKEN_FILE": str(folder / "token"),
        }
        del settings["KUBECONFIG"]
    node = Node.named(stack.api, "node-1")
    last_heard = node["meter_heard_at"]
    process = subprocess.Popen(
        [*kimo, "serve", "meter"], env=settings, preexec_fn=die_with_parent(signal.SIGTERM)
    )
    try:
        eventually(lambda: node["meter_heard_at"] != last_heard)
        yield folder / "home" / "meter" / "node-1.log"
    finally:
        process.terminate()
        assert process.wait(30) == 0
