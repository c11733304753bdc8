"""Kimo's image for the real node. It needs the package index, so it is built before the machine boots."""

import hashlib
import shutil
import subprocess

from tests.cluster.real_node import REGISTRY
from tests.support.image import Image
from tests.support.waiting import ROOT

SOURCES = ("kimo", "projects", "billing", "environments", "templates", "examples")
SOURCES += ("deploy/Containerfile", "pyproject.toml", "requirements.txt")


def build(machine):
    """Build the image in the machine's folder, unless it has been built from the same source."""
    folder, digest = machine / "image", hashlib.sha256()
    for path in sorted(path for name in SOURCES for path in (ROOT / name, *(ROOT / name).rglob("*"))):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(bytes(path) + path.read_bytes())
    if not (record := folder / digest.hexdigest()).exists():
        shutil.rmtree(folder, ignore_errors=True)
        Image(folder, TOOLS="")
        record.touch()


def push(machine):
    """Push the image to the running machine's registry, and return its name there."""
    folder, name = machine / "image", f"{REGISTRY}/kimo:1"
    store = (f"--root={folder}/store", f"--runroot={folder}/run", "--storage-driver=vfs")
    push = ("push", "--quiet", "--tls-verify=false", "localhost/kimo", f"docker://{name}")
    subprocess.run(["buildah", *store, *push], check=True)
    return name
