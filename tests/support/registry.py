"""A real registry on loopback, with one image in it."""

import hashlib
import io
import json
import platform
import shutil
import signal
import subprocess
import tarfile
from contextlib import contextmanager

import httpx

from kimo.core.orphans import die_with_parent
from tests.cluster.node.images import MANIFEST, build_busybox_root
from tests.support.needs import need
from tests.support.waiting import eventually, free_port

LOGIN = {"username": "builder", "password": "open-sesame"}
HTPASSWD = "builder:$2b$04$K5FKbYz9.sEP6SBlCRMu7eZ9YYOKeYnNTDV/keSHTo7izwvZ97g8y"


@contextmanager
def registry(folder, *, is_private=True):
    need(shutil.which("docker-registry") and shutil.which("busybox"), "It needs docker-registry and busybox")
    address = f"127.0.0.1:{free_port()}"
    (folder / "htpasswd").write_text(HTPASSWD)
    config = {
        "version": "0.1",
        "http": {"addr": address},
        "storage": {"inmemory": {}},
        "log": {"level": "error", "accesslog": {"disabled": True}},
        **({"auth": {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}} if is_private else {}),
    }
    (folder / "config.yml").write_text(json.dumps(config))
    with subprocess.Popen(
        ["docker-registry", "serve", folder / "config.yml"], preexec_fn=die_with_parent(signal.SIGKILL)
    ) as server:
        try:
            client = httpx.Client(
                base_url=f"http://{address}/v2/", auth=tuple(LOGIN.values()), trust_env=False
            )
            eventually(lambda: client.get("").is_success)
            _push(client, folder / "root")
            yield f"{address}/private:1", LOGIN
        finally:
            server.kill()


def _push(client, root):
    def upload(kind, content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        location = httpx.URL(client.post("private/blobs/uploads/").headers["Location"])
        client.put(location.copy_add_param("digest", digest), content=content).raise_for_status()
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(content)}

    build_busybox_root(root)
    with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
        archive.add(root / "bin", "bin")
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Env": ["PATH=/bin"], "Cmd": ["httpd", "-f", "-p", "8000"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": upload("config.v1+json", json.dumps(config).encode()),
        "layers": [upload("layer.v1.tar", layer.getvalue())],
    }
    client.put("private/manifests/1", json=manifest, headers={"Content-Type": MANIFEST}).raise_for_status()
