"""The small profile, installed on a real API server. Its containers' commands run as processes."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import pytest
import redis

from kimo.core.db.ids import random_label
from kimo.stack import programs
from tests.cluster.cluster import helm
from tests.support.claims import storage_class
from tests.support.release import ENTRYPOINT, NO_NODE, container_environ, remove_release
from tests.support.waiting import ROOT, eventually, free_port

# PostgreSQL refuses to run as root.
UNPRIVILEGED = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}


class SmallRelease:
    """A namespace at Pod Security `restricted`, in which to install the profile with its pods on no node."""

    def __init__(self, cluster, class_name, folder):
        self.cluster, self.name, self.folder = cluster, f"kimo-test-{random_label(6)}", folder
        self.ports = {"postgres": free_port(), "valkey": free_port()}
        self.values = {
            "image": "localhost/kimo:test",
            "nodeSelector": NO_NODE,
            "meter": {"nodeSelector": NO_NODE},
            "bundled": {"storageClass": class_name},
            "workloads": {"workspaces": {"storageClass": class_name}},
        }
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        cluster.kubectl("create", "namespace", self.name)
        cluster.kubectl("label", "namespace", self.name, *levels)

    def helm(self, verb, **changes):
        values = None if verb == "uninstall" else self.values | changes
        profile = [f"--values={ROOT}/deploy/chart/values-small.yaml"] if values else []
        # The last file wins, and the profile sets none of these values.
        return helm(verb, values, f"-n{self.name}", *profile, kubeconfig=self.cluster.kubeconfig)

    def get(self, *arguments):
        found = json.loads(self.cluster.kubectl("get", *arguments, f"-n{self.name}", "-ojson"))
        return found.get("items", found)

    def environ(self, container):
        """Return the container's environment, with this machine's folders and ports."""
        environ = container_environ(self.cluster, self.name, container)
        for name in ("KIMO_HOME", "KIMO_SPOOL", "KIMO_OBJECTS", "PGDATA", "PGHOST"):
            if name in environ:
                environ[name] = str(self.folder / environ[name].lstrip("/"))
        for name, address in {"KIMO_DATABASE_URL": "postgres:5432", "KIMO_REDIS_URL": "valkey:6379"}.items():
            if name in environ:
                port = self.ports[address.partition(":")[0]]
                environ[name] = environ[name].replace(f"kimo-{address}", f"127.0.0.1:{port}")
        folders = (programs.postgres(None), programs.fetch("valkey-server"), os.defpath)
        ports = {"PGPORT": str(self.ports["postgres"]), "PORT": str(self.ports["valkey"])}
        return environ | ports | {"PATH": os.pathsep.join(map(str, folders))}

    def setup_container(self, process):
        (container,) = self.get("deployment", f"kimo-{process}")["spec"]["template"]["spec"]["initContainers"]
        return container

    @contextmanager
    def server(self, name):
        """Run the command of the server's pod, which Pod Security has admitted, and yield its environment."""
        (pod,) = eventually(lambda: self.get("pods", f"-lapp.kubernetes.io/name={name}"))
        (container,) = pod["spec"]["containers"]
        environ = self.environ(container)
        with subprocess.Popen(container["command"], env=environ, cwd="/", **UNPRIVILEGED) as process:
            try:
                if probe := container["readinessProbe"].get("exec"):
                    eventually(lambda: not subprocess.call(probe["command"], env=environ), 90)
                yield environ
            finally:
                process.send_signal(signal.SIGINT)


def documented_database_commands():
    """Return the manual's commands that dump and restore the database in its pod."""
    page = (ROOT / "docs/getting-started/install-on-kubernetes.md").read_text()
    return map(shlex.split, re.findall(r"kimo-postgres-0 -- (.+) [<>]kimo\.dump", page))


@pytest.fixture
def small(stand_in, tmp_path):
    with ExitStack() as stack:
        # Unlike tmp_path, this folder is open to the user that the servers run as.
        folder = Path(tempfile.mkdtemp())
        stack.callback(shutil.rmtree, folder)
        for each in (folder, folder / "data", folder / "tmp"):
            each.mkdir(exist_ok=True)
            each.chmod(0o777)
        volumes = (tmp_path / name for name in "abc")
        release = SmallRelease(stand_in, stack.enter_context(storage_class(stand_in, *volumes)), folder)
        stack.callback(remove_release, stand_in, release.name)
        yield release


def test_the_pods_set_up_the_bundled_database_together_and_a_reinstall_opens_it(small):
    notes = small.helm("install")
    assert "port-forward service/kimo-gateway 8080:80" in notes
    containers = [small.setup_container(process) for process in ("web", "gateway")]
    settings = small.environ(containers[0])

    def set_up(container):
        command = [ENTRYPOINT, *container["args"]]
        return subprocess.run(command, env=settings, capture_output=True, text=True, timeout=240)

    with ThreadPoolExecutor(2) as threads:
        setups = threads.map(set_up, containers)
        with small.server("postgres"), small.server("valkey"):
            for done in setups:
                assert done.returncode == 0, done.stderr
                assert ".workloads.localhost:8080" in done.stdout
                assert settings["KIMO_ADMIN_PASSWORD"] not in done.stdout + done.stderr + notes
            with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
                psycopg.connect(settings["KIMO_DATABASE_URL"], password="wrong")
            with pytest.raises(redis.AuthenticationError):
                redis.Redis("127.0.0.1", small.ports["valkey"]).ping()
            with redis.from_url(settings["KIMO_REDIS_URL"]) as valkey:
                assert set(valkey.config_get("notify-keyspace-events")["notify-keyspace-events"]) == set("Ex")

    small.helm("upgrade", accessOnly=True)
    assert (len(small.get("statefulsets")), small.get("deployments")) == (2, [])
    small.helm("uninstall")
    small.cluster.kubectl("wait", "--for=delete", f"namespace/{small.name}-meter", "--timeout=80s")
    small.helm("install")
    assert small.environ(small.setup_container("web")) == settings
    (small.folder / "data/postgres").chmod(0o2770)  # As the kubelet does for fsGroup.
    with small.server("postgres") as in_pod:
        dump, restore = documented_database_commands()
        subprocess.run(restore, input=subprocess.check_output(dump, env=in_pod), env=in_pod, check=True)
        with psycopg.connect(settings["KIMO_DATABASE_URL"]) as database:
            assert database.execute("SELECT username FROM auth_user").fetchall() == [("admin",)]

    small.cluster.kubectl("delete", "secret", "kimo-generated", f"-n{small.name}")
    with pytest.raises(RuntimeError, match="whose Secret kimo-generated is gone"):
        small.helm("upgrade")
