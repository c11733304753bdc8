"""The guest's program and an interpreter for it, on the shared volume, where each pod can mount them."""

import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from environments.guest.program import pack
from environments.runtime.spec import GUEST_PORT, Mount, Owner, PodRef, PodSpec, Port
from environments.runtime.storage import GUEST_KITS, HELPER_LIMITS

KIND = "guest"
# Of all kits, so that one which is packed later shows in a pod that already runs.
MOUNT = Mount("KIMO_GUEST", GUEST_KITS, read_only=True)
PORT = Port("_guest", GUEST_PORT, hidden=True)
PACK = """import os, pathlib, sys
sys.path.insert(0, os.environ["FILES"] + "/guest.zip")
from kimo_guest import pack
pack.main(pathlib.Path(os.environ["STORE"], sys.argv[1]))
"""


def equip(spec: PodSpec) -> PodSpec:
    """Give a pod what a guest needs. Until one is started, that costs it nothing."""
    return replace(spec, mounts=(*spec.mounts, MOUNT), ports=(*spec.ports, PORT), allows_exec=True)


def start_command(image: str) -> list[str]:
    return pack.command(f"{MOUNT.folder}/{_version(image)}")


def packing_job(image: str, installation: str) -> PodSpec:
    """`image` has a Python, 3.11 or later."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, source in _sources().items():
            archive.writestr(f"kimo_guest/{name}", source)
    return PodSpec(
        ref=PodRef(Owner(KIND, f"{KIND}-{installation}-{_version(image)}", ""), "pack"),
        image=image,
        command=("python3", "-I", "-S", "-c", PACK, f"{GUEST_KITS}/{_version(image)}"),
        limits=HELPER_LIMITS,
        mounts=(Mount("STORE", ""),),
        files={"guest.zip": packed.getvalue()},
        restart=False,
        grace_s=1,
    )


@cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(Path(pack.__file__).parent.glob("*.py"))}


@cache
def _version(image: str) -> str:
    return hashlib.sha256(b"".join([image.encode(), *_sources().values()])).hexdigest()[:12]
