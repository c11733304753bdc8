"""A real registry on loopback, and images for it that are put together from layers."""

import gzip
import hashlib
import io
import json
import shutil
import signal
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import httpx

from kimo.config import builds
from kimo.core.child_processes import die_with_parent
from tests.cluster.node.images import MANIFEST, build_busybox_root
from tests.support.needs import need
from tests.support.waiting import eventually, free_port

LOGIN = {"username": "builder", "password": "open-sesame"}
HTPASSWD = "builder:$2b$04$K5FKbYz9.sEP6SBlCRMu7eZ9YYOKeYnNTDV/keSHTo7izwvZ97g8y"


class Registry(ExitStack):
    """A running registry. It starts with one `image`: busybox, serving HTTP on port 8000."""

    def __init__(self, folder, *, is_private=True):
        super().__init__()
        self.folder, self.is_private, self.host = folder, is_private, f"127.0.0.1:{free_port()}"

    def __enter__(self):
        need(
            shutil.which("docker-registry") and shutil.which("busybox"),
            "This test needs docker-registry and busybox",
        )
        (self.folder / "htpasswd").write_text(HTPASSWD)
        auth = {"auth": {"htpasswd": {"realm": "test", "path": str(self.folder / "htpasswd")}}}
        config = {
            "version": "0.1",
            "http": {"addr": self.host},
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "storage")}},
            "log": {"level": "error", "accesslog": {"disabled": True}},
        }
        (self.folder / "config.yml").write_text(json.dumps(config | (auth if self.is_private else {})))
        command = ["docker-registry", "serve", self.folder / "config.yml"]
        server = self.enter_context(subprocess.Popen(command, preexec_fn=die_with_parent(signal.SIGKILL)))
        self.callback(server.kill)
        options = {"auth": tuple(LOGIN.values()), "trust_env": False, "timeout": 120}
        self.client = self.enter_context(httpx.Client(base_url=f"http://{self.host}/v2/", **options))
        eventually(lambda: self.client.get("").is_success)
        self.image = self.push(
            "private", [busybox_layer()], Env=["PATH=/bin"], Cmd=["httpd", "-f", "-p", "8000"]
        )
        return self

    def push(self, name, layers, **config):
        """Push an image, and return its reference. `config` uses the OCI image specification's keys."""
        description = {"os": "linux", "architecture": builds.architecture(), "config": config}
        description["rootfs"] = {"type": "layers", "diff_ids": [diff_id(each) for each in layers]}
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self._upload(name, "config.v1+json", json.dumps(description).encode()),
            "layers": [self._upload(name, "layer.v1.tar" + "+gzip" * is_gzip(each), each) for each in layers],
        }
        self.client.put(
            f"{name}/manifests/1", json=manifest, headers={"Content-Type": MANIFEST}
        ).raise_for_status()
        return f"{self.host}/{name}:1"

    def delete_blobs(self, contents):
        for content in contents:
            shutil.rmtree(next(self.folder.glob(f"storage/**/blobs/sha256/*/{digest_of(content)[7:]}")))

    def _upload(self, name, kind, content):
        location = httpx.URL(self.client.post(f"{name}/blobs/uploads/").headers["Location"])
        self.client.put(
            location.copy_add_param("digest", digest_of(content)), content=content
        ).raise_for_status()
        return {
            "mediaType": f"application/vnd.oci.image.{kind}",
            "digest": digest_of(content),
            "size": len(content),
        }


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def is_gzip(content):
    return content.startswith(b"\x1f\x8b")


@cache
def diff_id(content):
    return digest_of(gzip.decompress(content) if is_gzip(content) else content)


def entry(name, content=b"", **attributes):
    """Return one member of a layer as (TarInfo, content). `attributes` are set on the TarInfo."""
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(content), 0o755 if content.startswith(b"#!") else 0o644
    for attribute, value in attributes.items():
        setattr(member, attribute, value)
    return member, content


def layer(*parts):
    """Return a tar archive. Each part is an `entry`, or a dict of file contents by path."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for part in parts:
            files = part.items() if isinstance(part, dict) else ()
            entries = [
                entry(path, text if isinstance(text, bytes) else text.encode()) for path, text in files
            ]
            for member, content in entries if isinstance(part, dict) else [part]:
                archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


@cache
def busybox_layer():
    def as_root(member):
        member.uid = member.gid = 0
        return member

    with (
        tempfile.TemporaryDirectory() as root,
        tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive,
    ):
        build_busybox_root(Path(root))
        archive.add(Path(root, "bin"), "bin", filter=as_root)
    return packed.getvalue()
