"""Checks the paths at which a pod is to mount volumes, and adds the volumes to a pod's spec."""

import json
import posixpath
from collections.abc import Collection, Mapping
from itertools import combinations

from msgspec.structs import replace

from environments.runtime import storage
from environments.runtime.spec import VOLUME_FOLDER, WORKSPACE_FOLDER, PodSpec
from environments.volumes.models import Volume
from kimo.core.errors import Invalid

MAX_MOUNTS = 8
MAX_PATH_BYTES = 255
# Kimo or the container runtime mounts these in every pod.
OWN_MOUNTS = (
    *("/kimo", "/dev", "/proc", "/sys"),
    *(f"/etc/{name}" for name in ("passwd", "group", "hosts", "hostname", "resolv.conf")),
)
# The local runtime's default image has the machine's own, which are read-only.
DEFAULT_IMAGE_FOLDERS = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc",
    "/nix",
    "/opt/kimo",
)


def check_paths(paths: Collection[str], *, workspace_alias: str, has_image: bool) -> None:
    """Raise Invalid unless a pod can mount a volume at each of the paths, given where its workspace is."""
    if len(paths) > MAX_MOUNTS:
        raise _invalid(f"A session can have {MAX_MOUNTS} mounts at most.")
    reserved = (*OWN_MOUNTS, *(() if has_image else DEFAULT_IMAGE_FOLDERS))
    for path in paths:
        if not path.isprintable() or len(path.encode()) > MAX_PATH_BYTES:
            raise _invalid(f"A path can be {MAX_PATH_BYTES} bytes of printable characters.")
        if path == "/" or ":" in path or path != posixpath.normpath(f"/{path.strip('/')}"):
            raise _invalid(f"{path!r} must be an absolute path such as /mnt/data, with no `..` or colon.")
        if taken := next((each for each in reserved if _overlaps(path, each)), None):
            raise _invalid(f"{path} overlaps {taken}, which the pod needs for itself.")
        if any(_contains(path, each) for each in (WORKSPACE_FOLDER, workspace_alias) if each):
            raise _invalid(f"{path} would hide the workspace. Choose a folder in it, or beside it.")
    for one, other in combinations(paths, 2):
        if _overlaps(_spell_out(one, workspace_alias)[0], _spell_out(other, workspace_alias)[0]):
            raise _invalid(f"{one} and {other} overlap.")


def add_volumes(spec: PodSpec, by_path: Mapping[str, str]) -> PodSpec:
    """Return the spec with the volume of each id mounted at its path. The one at VOLUME_FOLDER is $VOLUME.

    The pod is gated, because it may be created so late that a volume has become another pod's.
    """
    if not by_path:
        return spec
    mounts = []
    for volume in Volume.objects.filter(pk__in=by_path.values()).order_by("pk"):
        given = (path for path, volume_id in by_path.items() if volume_id == volume.pk)
        paths = tuple(each for path in given for each in _spell_out(path, spec.scratch_alias))
        mounts.append(replace(storage.volume(volume.pk, volume.size_gib), aliases=paths))
    described = {each.variable: {"size_mib": each.size_mib, "paths": each.aliases} for each in mounts}
    env = {"KIMO_MOUNTS": json.dumps(described)} | (
        {"VOLUME": VOLUME_FOLDER} if VOLUME_FOLDER in by_path else {}
    )
    return replace(spec, mounts=(*spec.mounts, *mounts), env=spec.env | env, gated=True)


def _spell_out(path: str, workspace_alias: str) -> tuple[str, ...]:
    """Return each path that names this folder: two if it is in a workspace that has an alias."""
    for top in (WORKSPACE_FOLDER, workspace_alias) if workspace_alias else ():
        if _contains(top, path):
            return WORKSPACE_FOLDER + path.removeprefix(top), workspace_alias + path.removeprefix(top)
    return (path,)


def _contains(folder: str, path: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _overlaps(one: str, other: str) -> bool:
    return _contains(one, other) or _contains(other, one)


def _invalid(message: str) -> Invalid:
    return Invalid.field("volume_mounts", message)
