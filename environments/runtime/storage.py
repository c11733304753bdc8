"""Paths and jobs for the workspaces on the shared volume, which Kimo's own processes never mount.

Each job is the spec of a helper pod, so it is the same on every runtime, nobody waits for it, and a symlink
in a workspace leads no further than that pod's mounts. A job is safe to interrupt, and to run twice.

Layout 1: an environment has `v1/<id>/<revision>/`, and a revision appears whole, by a rename. A session has
`sessions/v1/<id>/`.
"""

import hashlib
from dataclasses import dataclass

from msgspec.structs import replace

from environments.runtime.seeds import archive
from environments.runtime.spec import FILE_SERVER, WORKSPACE_VARIABLE, Limits, Mount, Owner, PodRef, PodSpec

LAYOUT = "v1"
SESSIONS = f"sessions/{LAYOUT}"
FIRST_REVISION = 1
FIRST_DRAFT = f"{FIRST_REVISION}.part"
GUEST_BUNDLES = "guest"
# These pods save files or free space, so the local node runs them on a full disk and while it is cordoned.
CLEANUP_ROLES = ("prune", "remove", "survey", FILE_SERVER)
# These pods only make new files, which belong to USER_ID. Other helpers work on the files of any user.
CREATING_ROLES = ("seed", "trial", "pack")
STORE = Mount("STORE", "")
HELPER_LIMITS = Limits(cpu=0.5, memory_mib=256, disk_mib=64)

# A workload may have taken the permissions off its own folders.
SCRIPT_HEADER = """set -eu
discard() {
    # Only folders are opened at first, since a file may be a hard link to one that is in use.
    rm -rf "$1" 2>/dev/null && return
    find "$1" -type d ! -perm -700 -exec chmod u+rwx {} ';' || true
    rm -rf "$1" 2>/dev/null || { chmod -R u+rwX "$1" || true; rm -rf "$1"; }
}
"""
SEED = """mkdir -p "$STORE/$1" && cd "$STORE/$1"
[ ! -d "$2" ] || exit 0
discard "$2.part" && mkdir "$2.part"
tar -xzf "$FILES/seed.tar.gz" -C "$2.part"
mv "$2.part" "$2"
"""
FINISH_SEED = 'if [ -d "$1" ]; then discard "$1.part"; else mv "$1.part" "$1"; fi'
PRUNE = """for entry in [0-9]*; do
    if [ -e "$entry" ] && [ "$entry" != "$1" ] && [ "${entry%.part}" -le "$2" ]; then discard "$entry"; fi
done
"""
LIST_FOLDERS = """cd "$STORE"
for entry in "$1"/*/[0-9]* "$2"/*; do [ ! -d "$entry" ] || echo "$entry"; done | tail -n "+$3" | head -n "$4"
echo end
"""
REMOVE = 'discard "$1"; discard "$1.part"'
CHECK_VOLUME = ": >.kimo-trial && rm .kimo-trial"


def workspace(owner_id: str, revision: int) -> Mount:
    """Return the mount of one revision of an environment's workspace."""
    return Mount(WORKSPACE_VARIABLE, f"{LAYOUT}/{owner_id}/{revision}")


def revisions(owner: Owner) -> Mount:
    """Return the mount of the folder that holds all of an environment's revisions."""
    return Mount("REVISIONS", f"{LAYOUT}/{owner.id}")


def session_workspace(workspace_id: str) -> Mount:
    """Return the mount of a session's workspace, or with an empty id, of the folder that holds them all."""
    return Mount(WORKSPACE_VARIABLE, f"{SESSIONS}/{workspace_id}".rstrip("/"))


def as_user(job: PodSpec, user: int | None) -> PodSpec:
    """Return the job, changed so that it can read and remove the files of a pod that ran as `user`."""
    return replace(job, user=user, capabilities=("DAC_OVERRIDE", "FOWNER") if user == 0 else ())


def image_volumes(owner_id: str) -> str:
    """Return where the store keeps what an environment has written to its image's VOLUME folders."""
    return f"{LAYOUT}/{owner_id}/image-volumes"


def image_volume_name(service: str, folder: str) -> str:
    """Return the name under `image_volumes` of a service's VOLUME folder. "" is the main command."""
    return hashlib.sha256(f"{service}:{folder}".encode()).hexdigest()[:16]


def volume(volume_id: str, size_gib: int = 0) -> Mount:
    """Return the mount of a whole volume, in a folder under /kimo that a variable of its own names."""
    variable = f"KIMO_MOUNT_{volume_id.rpartition('-')[2].upper()}"
    return Mount(variable, "", volume=volume_id, size_mib=size_gib * 1024)


@dataclass(frozen=True)
class StorageJobs:
    helper_image: str

    def seed(self, owner: Owner, files: dict[str, str]) -> PodSpec:
        """Return the job that makes an environment's first revision from these files."""
        arguments, packed = [revisions(owner).path, FIRST_REVISION], {"seed.tar.gz": archive(files)}
        return self._job(PodRef(owner, "seed"), SEED, arguments, STORE, files=packed)

    def finish_seed(self, owner: Owner) -> PodSpec:
        """Return the job that renames FIRST_DRAFT to revision 1. The caller adds what fills the draft."""
        job = self._job(PodRef(owner, "seed"), FINISH_SEED, [FIRST_REVISION])
        return replace(job, scratch={}, store_path=revisions(owner).path)

    def prune(self, owner: Owner, *, keep: int, up_to: int) -> PodSpec:
        """Return the job that removes an environment's revisions and drafts up to `up_to`, except `keep`."""
        return self._job(PodRef(owner, "prune", up_to), PRUNE, [keep, up_to], revisions(owner))

    def remove(self, owner: Owner, generation: int = 0) -> PodSpec:
        """Return the job that removes all of an environment's revisions."""
        return self._job(PodRef(owner, "remove", generation), REMOVE, [revisions(owner).path], STORE)

    def remove_session_workspace(self, owner: Owner, workspace_id: str) -> PodSpec:
        """Return the job that removes a session's workspace."""
        path = session_workspace(workspace_id).path
        return replace(self._job(PodRef(owner, "remove"), REMOVE, [path], STORE), removed_path=path)

    def list_folders(self, owner: Owner, *, offset: int, limit: int) -> PodSpec:
        """Return the job that prints a page of the paths of revisions and session workspaces, then `end`."""
        arguments = [LAYOUT, SESSIONS, offset + 1, limit]
        job = self._job(PodRef(owner, "survey"), LIST_FOLDERS, arguments, replace(STORE, read_only=True))
        return replace(job, own_users=False)  # It runs after a restore, when no worker can test the cluster.

    def check_volume(self, owner: Owner) -> PodSpec:
        """Return the job that writes to a new volume. Most storage classes provision only for a pod."""
        return self._job(PodRef(owner, "trial"), CHECK_VOLUME, [], volume(owner.id))

    def _job(
        self, ref: PodRef, script: str, arguments: list, *mounts: Mount, files: dict[str, bytes] | None = None
    ) -> PodSpec:
        """Return the spec of a helper pod that runs the shell script once, with these arguments."""
        return PodSpec(
            ref=ref,
            image=self.helper_image,
            command=("sh", "-c", SCRIPT_HEADER + script, ref.role, *map(str, arguments)),
            limits=HELPER_LIMITS,
            mounts=mounts,
            files=files or {},
            is_helper=True,
            restart=False,
            grace_s=1,
        )
