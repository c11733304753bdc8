"""Builds and runs the emulated machine, which has a real kubelet."""

import hashlib
import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from kimo.core.child_processes import die_with_parent
from tests.cluster.cluster import Cluster
from tests.support.waiting import eventually

# The variable in which the tests find the folder of the running machine.
VARIABLE = "KIMO_TEST_REAL_NODE"
SCRIPT = Path(__file__).with_name("emulated-node")
PACKAGES = ("kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34", "etcd", "coredns")
# The Debian package of each program that the machine needs.
PROGRAMS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "mmdebstrap": "mmdebstrap",
    "mke2fs": "e2fsprogs",
    "buildah": "buildah",
    "docker-registry": "docker-registry",
    "busybox": "busybox-static",
    "ip": "iproute2",
    "openssl": "openssl",
}
HOST = "10.200.0.1"
REGISTRY = f"{HOST}:5000"
# Debian with PostgreSQL, Valkey and nginx. Its command is nginx, as root.
SERVERS_IMAGE = f"{REGISTRY}/servers:1"


class RealNode(Cluster):
    """The cluster of the running machine. It has one node, and only ReadWriteOnce volumes."""

    access_mode = "ReadWriteOnce"

    def __init__(self, folder, machine):
        super().__init__(folder, Path(machine, "kubeconfig"))
        self.machine = Path(machine)

    @contextmanager
    def switched_off(self):
        """Cut the node's power for the block. Afterwards, boot it and wait until it takes pods again."""
        boot_id = self._read_node()["status"]["nodeInfo"]["bootID"]
        subprocess.run([SCRIPT, "power", self.machine, "off"], check=True)
        try:
            yield
        finally:
            subprocess.run([SCRIPT, "power", self.machine, "on"], check=True)
            eventually(lambda: self._read_node()["status"]["nodeInfo"]["bootID"] != boot_id, 60)
            eventually(lambda: not self._read_node()["spec"].get("taints"), 60)

    def _read_node(self):
        return json.loads(self.kubectl("get", "node", "node-1", "-ojson"))


def build(folder):
    """Build the machine in the folder, unless this version of the script already has."""
    version, record = hashlib.sha256(SCRIPT.read_bytes()).hexdigest(), folder / "version"
    if not (record.exists() and record.read_text() == version):
        print(f"Building the emulated machine in {folder}, once.", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run([SCRIPT, "build", folder], check=True, umask=0o022)
        record.write_text(version)


@contextmanager
def running(folder):
    """Run the machine, its control plane and its registry during the block."""
    shutil.rmtree(folder / "state", ignore_errors=True)
    with subprocess.Popen([SCRIPT, "up", folder], preexec_fn=die_with_parent(signal.SIGKILL)) as machine:
        try:
            eventually(lambda: (folder / "state/ready").exists() or machine.poll() is not None, 900)
            assert machine.poll() is None, f"The machine did not start. See the logs in {folder}/state"
            yield
        finally:
            machine.kill()
