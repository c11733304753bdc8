"""Lets pods run with no shared claim: each session's workspace is then on a claim of its own."""

from msgspec.structs import replace

from environments.runtime.spec import MAIN, Mount, PodSpec
from environments.runtime.storage import GUEST_BUNDLES, SESSIONS
from environments.runtime.workloads import SpecRejected

NO_SHARED_CLAIM = "this cluster has no shared claim for workspaces (KIMO_WORKSPACE_CLAIM is none)"
# The claim's root may have a lost+found.
FOLDER = "workspace"


def adapt(spec: PodSpec) -> PodSpec:
    """Return the spec with nothing of the shared volume. Raises SpecRejected if it cannot do without.

    The guest then comes by a debug container, which unlike an init container holds no CPU during a pause.
    """
    if workspace_id(spec.removed_path):  # Its claim is deleted instead, which leaves the job nothing to do.
        return replace(spec, command=("true",), mounts=())
    kept = [mount for mount in spec.mounts if mount.volume or mount.path != GUEST_BUNDLES]
    return replace(
        spec,
        mounts=tuple(map(_from_own_claim, kept)),
        store_path=spec.store_path and FOLDER,
        store_volume=spec.store_path and _require_workspace_id(spec.store_path),
        allows_debugging=spec.allows_debugging or len(kept) < len(spec.mounts),
    )


def workspace_id(path: str) -> str:
    """Return the id of the session's workspace at that path of the shared volume, or "" if it is none."""
    parent, _, name = path.rpartition("/")
    return name if parent == SESSIONS else ""


def size_of_new_claim(spec: PodSpec) -> int:
    """Return the MiB of the claim that an adapted spec needs made, or 0 if it needs none or finds one.

    That is an eighth more than its disk limit, for the file system's own use.
    """
    is_new = spec.ref.role == MAIN and spec.store_volume == spec.ref.owner.id
    return spec.limits.disk_mib * 9 // 8 if is_new else 0


def _from_own_claim(mount: Mount) -> Mount:
    return mount if mount.volume else replace(mount, volume=_require_workspace_id(mount.path), path=FOLDER)


def _require_workspace_id(path: str) -> str:
    if not (found := workspace_id(path)):
        raise SpecRejected(f"Only sessions and instances can run, because {NO_SHARED_CLAIM}.")
    return found
