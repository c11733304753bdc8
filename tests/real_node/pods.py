"""Reads a workload's pod from outside Kimo, to compare with what Kimo says."""

from datetime import datetime


def pod_of(stack, workload):
    """Return the manifest of the workload's one pod."""
    (pod,) = stack.namespace.get("pods", f"-lkimo.dev/owner={workload.id},kimo.dev/role=main")
    return pod


def in_pod(stack, workload, script):
    """Run a shell script in the workload's main container with kubectl, and return its output."""
    name = pod_of(stack, workload)["metadata"]["name"]
    return stack.namespace.kubectl("exec", name, "--container=main", "--", "sh", "-c", script)


def read_cgroup(stack, workload, name):
    """Return the words of a file in the cgroup of the workload's main container."""
    return in_pod(stack, workload, f"cat /sys/fs/cgroup/{name}").split()


def timestamp(text):
    return datetime.fromisoformat(text).timestamp()
