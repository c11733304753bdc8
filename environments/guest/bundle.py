"""The guest's program and an interpreter for it, on the shared volume, where each pod can mount them."""

import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

from django.conf import settings
from django.utils.crypto import salted_hmac
from msgspec.structs import replace

from environments.guest.program import pack
from environments.runtime.spec import (
    GUEST_PORT,
    WORKSPACE_FOLDER,
    Limits,
    Mount,
    Owner,
    PodRef,
    PodSpec,
    Port,
    Prelude,
)
from environments.runtime.storage import GUEST_KITS, HELPER_LIMITS

KIND = "guest"
# Of all kits, so that one which is packed later shows in a pod that already runs.
MOUNT = Mount("KIMO_GUEST", GUEST_KITS, read_only=True)
PORT = Port("_guest", GUEST_PORT, hidden=True)
OWN_KIT = ".kimo/kit"
FROM_SOURCE = """import os, pathlib, sys
sys.path.insert(0, os.environ["FILES"] + "/guest.zip")
"""
PACK = "from kimo_guest import pack; pack.main(pathlib.Path(os.environ[sys.argv[1]], sys.argv[2]))"
INTAKE = "from kimo_guest import intake; intake.main(*sys.argv[1:])"
HELPER = "from kimo_guest import helper; helper.main()"


def token(ref: PodRef) -> str:
    return salted_hmac("kimo.guest", f"{ref.owner.id}/{ref.generation}", algorithm="sha256").hexdigest()


def equip(spec: PodSpec) -> PodSpec:
    """Give a pod what a guest needs. Until one is started, that costs it nothing."""
    return replace(_with_port(spec), mounts=(*spec.mounts, MOUNT), allows_exec=True)


def equip_alone(spec: PodSpec) -> PodSpec:
    """For a pod that must not mount the shared volume: it packs a kit of its own."""
    prelude = Prelude(settings.GUEST_IMAGE, _python(PACK, "WORKSPACE", OWN_KIT), {"guest.zip": _zipped()})
    return replace(_with_port(spec), prelude=prelude, allows_exec=True)


def begin_as(spec: PodSpec, snapshot_id: str, subfolder: str = "") -> PodSpec:
    """Return a pod in which nothing starts until Kimo has sent it that snapshot, into its workspace."""
    command = _python(INTAKE, subfolder)
    prelude = Prelude(settings.GUEST_IMAGE, command, _files(spec.ref), PORT.name, awaits=snapshot_id)
    return replace(_with_port(spec), scratch={}, prelude=prelude)


def helper(ref: PodRef, *mounts: Mount, limits: Limits = HELPER_LIMITS) -> PodSpec:
    """Return a helper pod that takes Kimo's calls about the files in these mounts, until it is deleted."""
    return PodSpec(
        ref=ref,
        image=settings.GUEST_IMAGE,
        command=_python(HELPER),
        limits=limits,
        ports=(replace(PORT, hidden=False),),
        mounts=mounts,
        files=_files(ref),
        is_helper=True,
        restart=False,
        grace_s=1,
    )


def start_command(image: str, *, alone: bool = False) -> list[str]:
    return pack.command(f"{WORKSPACE_FOLDER}/{OWN_KIT}" if alone else f"{MOUNT.folder}/{_version(image)}")


def packing_job(image: str, installation: str) -> PodSpec:
    """`image` has a Python, 3.11 or later."""
    return PodSpec(
        ref=PodRef(Owner(KIND, f"{KIND}-{installation}-{_version(image)}", ""), "pack"),
        image=image,
        command=_python(PACK, "STORE", f"{GUEST_KITS}/{_version(image)}"),
        limits=HELPER_LIMITS,
        mounts=(Mount("STORE", ""),),
        files={"guest.zip": _zipped()},
        is_helper=True,
        restart=False,
        grace_s=1,
    )


def _with_port(spec: PodSpec) -> PodSpec:
    return spec if PORT in spec.ports else replace(spec, ports=(*spec.ports, PORT))


def _files(ref: PodRef) -> dict[str, bytes]:
    return {"guest.zip": _zipped(), "token": token(ref).encode()}


def _python(statement: str, *arguments: str) -> tuple[str, ...]:
    return ("python3", "-I", "-S", "-c", FROM_SOURCE + statement, *arguments)


@cache
def _zipped() -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, source in _sources().items():
            archive.writestr(zipfile.ZipInfo(f"kimo_guest/{name}"), source, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


@cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(Path(pack.__file__).parent.glob("*.py"))}


@cache
def _version(image: str) -> str:
    return hashlib.sha256(b"".join([image.encode(), *_sources().values()])).hexdigest()[:12]
