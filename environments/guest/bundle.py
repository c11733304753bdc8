"""Gets the guest into pods: as a bundle with its own interpreter, or as source for an image with Python."""

import base64
import hashlib
import io
import zipfile
from functools import cache, partial
from pathlib import Path

from django.conf import settings
from django.utils.crypto import salted_hmac
from msgspec.structs import replace

from environments.guest.program import pack
from environments.runtime.spec import (
    DEBUG_FOLDER,
    DEBUG_VARIABLE,
    GUEST_PORT,
    WORKSPACE_FOLDER,
    DebugContainer,
    InitContainer,
    Limits,
    Mount,
    Owner,
    PodPort,
    PodRef,
    PodSpec,
)
from environments.runtime.storage import GUEST_BUNDLES, HELPER_LIMITS

KIND = "guest"
# The folder of all bundles is mounted, so that a bundle packed later appears in pods that already run.
MOUNT = Mount("KIMO_GUEST", GUEST_BUNDLES, read_only=True)
PORT = PodPort("_guest", GUEST_PORT, hidden=True)
STANDALONE_FOLDER = ".kimo/kit"
IMPORT_FROM_ZIP = """import os, pathlib, sys
sys.path.insert(0, os.environ["FILES"] + "/guest.zip")
"""
# A debug container has no $FILES, so it gets the archive as its last argument.
IMPORT_FROM_ARGUMENT = """import base64, os, pathlib, sys, tempfile
archive = tempfile.NamedTemporaryFile(buffering=0)
archive.write(base64.b64decode(sys.argv.pop()))
sys.path.insert(0, archive.name)
"""
RUN_PACK = "from kimo_guest import pack; pack.main(pathlib.Path(os.environ[sys.argv[1]], sys.argv[2]))"
RUN_RESTORE = "from kimo_guest import restore_receiver; restore_receiver.main(*sys.argv[1:])"
RUN_HELPER = "from kimo_guest import helper, owners; owners.become_workspace_owner(); helper.main()"

_helper_spec = partial(PodSpec, is_helper=True, restart=False, grace_s=1)


def derive_token(ref: PodRef, secret_key: str | None = None) -> str:
    """Return the secret that Kimo shares with the guest in that generation of a workload's pod."""
    return salted_hmac(
        "kimo.guest", f"{ref.owner.id}/{ref.generation}", secret_key, algorithm="sha256"
    ).hexdigest()


def add_guest(spec: PodSpec) -> PodSpec:
    """Return the spec with the guest's port, the mount of bundles, and exec allowed. No guest is started."""
    return replace(_add_port(spec), mounts=(*spec.mounts, MOUNT), allows_exec=True)


def add_standalone_guest(spec: PodSpec) -> PodSpec:
    """Return the spec with the guest's port, and an init container that packs a bundle into the workspace.

    This is for a pod that must not mount the shared volume.
    """
    command = _python_command(RUN_PACK, "WORKSPACE", STANDALONE_FOLDER)
    packer = InitContainer(settings.GUEST_IMAGE, command, {"guest.zip": _build_zip()})
    return replace(_add_port(spec), init_container=packer, allows_exec=True)


def allow_guest_on_request(spec: PodSpec) -> PodSpec:
    """Return the spec with the guest's port, and debugging allowed.

    This is for a pod that strangers attack. It has no bundle, and so no interpreter that its image lacks,
    until `debug_packer` has run in it.
    """
    return replace(_add_port(spec), allows_debugging=True)


def debug_packer(image: str, attempt: int) -> DebugContainer:
    """Return the debug container that packs a bundle from `image` into its pod's debug folder."""
    archive, version = base64.b64encode(_build_zip()).decode(), _version(image)
    command = ("python3", "-I", "-S", "-c", IMPORT_FROM_ARGUMENT + RUN_PACK, DEBUG_VARIABLE, version, archive)
    return DebugContainer(f"{KIND}-{version}-{attempt}", image, command)


def add_restore_receiver(spec: PodSpec, snapshot_id: str, subfolder: str = "") -> PodSpec:
    """Return the spec with an init container that waits to receive that snapshot into the workspace."""
    command = _python_command(RUN_RESTORE, subfolder)
    receiver = InitContainer(
        settings.GUEST_IMAGE, command, _program_files(spec.ref), PORT.name, awaited_snapshot=snapshot_id
    )
    return replace(_add_port(spec), scratch={}, init_container=receiver)


def helper_pod_spec(ref: PodRef, *mounts: Mount, limits: Limits = HELPER_LIMITS) -> PodSpec:
    """Return the spec of a helper pod that serves Kimo's calls on these mounts, until it is deleted."""
    return _helper_spec(
        ref=ref,
        image=settings.GUEST_IMAGE,
        command=_python_command(RUN_HELPER),
        limits=limits,
        ports=(replace(PORT, hidden=False),),
        mounts=mounts,
        files=_program_files(ref),
    )


def start_command(image: str, *, standalone: bool = False) -> list[str]:
    """Return the argv that starts the guest from the shared bundle for `image`, or from the pod's own."""
    folder = f"{WORKSPACE_FOLDER}/{STANDALONE_FOLDER}" if standalone else f"{MOUNT.folder}/{_version(image)}"
    return pack.start_command(folder)


def debug_start_command(image: str) -> list[str]:
    """Return the argv that starts the guest from the bundle that `debug_packer` has packed from `image`."""
    return pack.start_command(f"{DEBUG_FOLDER}/{_version(image)}")


def installer_pod_spec(image: str, installation: str) -> PodSpec:
    """Return the spec of a helper pod that packs a bundle from `image`, which needs Python 3.11 or later."""
    return _helper_spec(
        ref=PodRef(Owner(KIND, f"{KIND}-{installation}-{_version(image)}", ""), "pack"),
        image=image,
        command=_python_command(RUN_PACK, "STORE", f"{GUEST_BUNDLES}/{_version(image)}"),
        limits=HELPER_LIMITS,
        mounts=(Mount("STORE", ""),),
        files={"guest.zip": _build_zip()},
    )


def _add_port(spec: PodSpec) -> PodSpec:
    return spec if PORT in spec.ports else replace(spec, ports=(*spec.ports, PORT))


def _program_files(ref: PodRef) -> dict[str, bytes]:
    return {"guest.zip": _build_zip(), "token": derive_token(ref).encode()}


def _python_command(statement: str, *arguments: str) -> tuple[str, ...]:
    """Return the argv that runs `statement` in the image's Python, with $FILES/guest.zip importable."""
    return ("python3", "-I", "-S", "-c", IMPORT_FROM_ZIP + statement, *arguments)


@cache
def _build_zip() -> bytes:
    """Return a zip archive of the guest's source, as the package `kimo_guest`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in _read_sources().items():
            archive.writestr(zipfile.ZipInfo(f"kimo_guest/{name}"), source, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@cache
def _read_sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(Path(pack.__file__).parent.glob("*.py"))}


@cache
def _version(image: str) -> str:
    """Return the name of a bundle's folder: a hash of the image's name and the guest's source."""
    return hashlib.sha256(b"".join([image.encode(), *_read_sources().values()])).hexdigest()[:12]
