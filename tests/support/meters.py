import json
import signal
import subprocess
import sys
from contextlib import contextmanager

from kimo.core.child_processes import die_with_parent
from tests.support.waiting import eventually


@contextmanager
def meter_on_node(stack, folder):
    """Yield the path of a running meter's log.

    On Kubernetes, this freezes the meter of `kimo up` and starts one configured as in the DaemonSet.
    """
    if not stack.namespace:
        yield stack.home.path / "meter" / "local.log"
        return
    kimo = [sys.executable, "-m", "kimo"]
    status = json.loads(stack.namespace.kubectl("get", "node", "node-1", "-ojson"))["status"]
    settings = {
        "KIMO_HOME": str(folder / "home"),
        "KIMO_METER_URL": stack.origin,
        "KIMO_METER_TOKEN": subprocess.check_output(
            [*kimo, "manage", "metertoken"], env=stack.environ, text=True
        ),
        "KIMO_NODE_NAME": "node-1",
        "KIMO_KUBELET_URL": f"https://127.0.0.1:{status['daemonEndpoints']['kubeletEndpoint']['Port']}",
        "KIMO_NAMESPACE": stack.namespace.name,
        "KUBECONFIG": str(stack.namespace.kubeconfig),
    }
    log = folder / "home" / "meter" / "node-1.log"
    with stack.frozen("meter"):
        process = subprocess.Popen(
            [*kimo, "serve", "meter"], env=settings, preexec_fn=die_with_parent(signal.SIGTERM)
        )
        try:
            eventually(log.exists)
            yield log
        finally:
            process.terminate()
            assert process.wait(30) == 0
