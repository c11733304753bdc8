"""Reads a workload's pod from outside Kimo, to compare with what Kimo says."""

import json
from contextlib import contextmanager
from datetime import datetime


def pod_of(stack, workload):
    """Return the manifest of the workload's one pod."""
    (pod,) = stack.namespace.get("pods", f"-lkimo.dev/owner={workload.id},kimo.dev/role=main")
    return pod


@contextmanager
def recording_pods(stack):
    """Yield a list that, after the block, has each version that any of the stack's pods had during it."""
    path, history = f"/api/v1/namespaces/{stack.namespace.name}/pods", []
    start = json.loads(stack.namespace.kubectl("get", "--raw", path))["metadata"]["resourceVersion"]
    yield history
    events = stack.namespace.kubectl(
        "get", "--raw", f"{path}?watch=1&timeoutSeconds=3&resourceVersion={start}"
    )
    history.extend(json.loads(line)["object"] for line in events.splitlines())


def in_pod(stack, workload, script):
    """Run a shell script in the workload's main container with kubectl, and return its output."""
    name = pod_of(stack, workload)["metadata"]["name"]
    return stack.namespace.kubectl("exec", name, "--container=main", "--", "sh", "-c", script)


def timestamp(text):
    return datetime.fromisoformat(text).timestamp()


class NodeShell:
    """A privileged pod that sees the node's processes and cgroups. Unlike an exec, it is not throttled."""

    def __init__(self, cluster):
        self.cluster = cluster

    def __enter__(self):
        container = {"name": "shell", "image": "busybox:1.37", "command": ["sleep", "86400"]}
        spec = {"hostPID": True, "containers": [container | {"securityContext": {"privileged": True}}]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "node-shell"}, "spec": spec}
        self.cluster.kubectl("apply", "-f-", stdin=json.dumps(pod))
        self.cluster.kubectl("wait", "pod/node-shell", "--for=condition=Ready", "--timeout=300s")
        return self

    def __exit__(self, *_):
        self.cluster.kubectl("delete", "pod/node-shell", "--grace-period=1")

    def in_cgroup(self, pod, script):
        """Run a shell script in the cgroup folder of the pod's main container, and return its words."""
        container_id = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        folder = f"/proc/1/root/sys/fs/cgroup/kubepods/pod{pod['metadata']['uid']}/{container_id}"
        return self.cluster.kubectl("exec", "node-shell", "--", "sh", "-ec", f"cd {folder}; {script}").split()
