"""Runs JupyterHub with KubeSpawner and its own proxy on loopback, with a given container for each user."""

import json
import os
import secrets
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import httpx

from benchmarks import peers
from kimo.core.child_processes import die_with_parent, signal_group
from tests.cluster.cluster import Namespace
from tests.support.waiting import eventually, free_port

LOOPBACK = "127.0.0.1"


@dataclass
class Hub:
    origin: str
    api: httpx.Client
    log: Path

    def add_users(self, names: list[str]) -> None:
        self.api.post("users", json={"usernames": names}).raise_for_status()

    def stop_all(self) -> None:
        for user in self.api.get("users", params={"state": "active"}).json():
            self.api.delete(f"users/{user['name']}/server")
        eventually(lambda: not self.api.get("users", params={"state": "active"}).json(), 120)

    async def start(self, user: str) -> None:
        """Start a user's server, and wait for the app's first byte.

        The hub reports when the server is ready, so no time is lost to polling.
        """
        server = f"/hub/api/users/{user}/server"
        headers = {"Authorization": self.api.headers["Authorization"]}
        async with aiohttp.ClientSession(self.origin, raise_for_status=True) as session:
            async with session.post(server, headers=headers) as answer:
                is_pending = answer.status == 202
            if is_pending:
                async with session.get(f"{server}/progress", headers=headers) as events:
                    await events.read()
            page = await session.get(f"/user/{user}/", allow_redirects=False, raise_for_status=False)
            # The app answers 404 for this path. What counts is that the response comes from the app.
            if "SimpleHTTP" not in page.headers.get("Server", ""):
                raise RuntimeError(f"JupyterHub did not start {user}:\n{self.log.read_text()[-4000:]}")
            page.close()


@contextmanager
def running(folder: Path, namespace: Namespace, spec: dict[str, Any]) -> Iterator[Hub]:
    port, token = free_port(consecutive=3), secrets.token_hex(16)
    (folder / "hub.json").write_text(json.dumps(_settings(port, token, namespace, spec)))
    with (folder / "hub.log").open("w") as log:
        process = subprocess.Popen(
            [peers.jupyterhub(), "--config=hub.json"],
            cwd=folder,
            env={"PATH": os.environ["PATH"], "KUBECONFIG": str(namespace.cluster.kubeconfig)},
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=die_with_parent(signal.SIGTERM),
        )
    origin, headers = f"http://{LOOPBACK}:{port}", {"Authorization": f"token {token}"}
    try:
        with httpx.Client(base_url=f"{origin}/hub/api/", headers=headers, timeout=60, trust_env=False) as api:
            eventually(lambda: process.poll() is not None or api.get("users").is_success, 120)
            if process.returncode is not None:
                raise SystemExit(f"JupyterHub did not start:\n{(folder / 'hub.log').read_text()}")
            yield Hub(origin, api, folder / "hub.log")
    finally:
        process.terminate()  # The hub stops its proxy.
        try:
            process.wait(60)
        finally:
            signal_group(process.pid, signal.SIGKILL)


def _settings(port: int, token: str, namespace: Namespace, spec: dict[str, Any]) -> dict[str, Any]:
    """Return JupyterHub's configuration, which changes only the addresses and the pod.

    The hub polls the app itself, so the pod has no probe.
    """
    (main,) = spec["containers"]
    return {
        "JupyterHub": {
            "bind_url": f"http://{LOOPBACK}:{port}",
            "hub_bind_url": f"http://{LOOPBACK}:{port + 1}",
            "authenticator_class": "null",
            "spawner_class": "kubespawner.KubeSpawner",
            "services": [{"name": "benchmark", "api_token": token}],
            "load_roles": [
                {"name": "starter", "scopes": ["admin:users", "admin:servers"], "services": ["benchmark"]}
            ],
        },
        "Authenticator": {"allow_all": True},
        "ConfigurableHTTPProxy": {
            "command": [str(peers.configurable_http_proxy())],
            "api_url": f"http://{LOOPBACK}:{port + 2}",
        },
        "KubeSpawner": {
            "namespace": namespace.name,
            "image": main["image"],
            "cmd": main["command"],
            "port": main["ports"][0]["containerPort"],
            "volumes": spec["volumes"],
            "volume_mounts": main["volumeMounts"],
            "working_dir": main["workingDir"],
            "pod_security_context": spec["securityContext"],
            "container_security_context": main["securityContext"],
            "extra_container_config": {"resources": main["resources"]},
            "extra_pod_config": {"shareProcessNamespace": spec["shareProcessNamespace"]},
        },
    }
