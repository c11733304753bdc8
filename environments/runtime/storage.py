"""Workspaces on the shared volume, which Kimo's own processes never mount.

Each job is the spec of a helper pod, so it is the same on every runtime, nobody waits for it, and a link
in a workspace leads no further than that pod's mounts. Each may be cut off, or run twice.

Layout 1: `v1/<owner id>/<revision>/`. A revision appears whole, by a rename.
"""

from dataclasses import dataclass

from environments.runtime.seeds import archive
from environments.runtime.spec import WORKSPACE_VARIABLE, Limits, Mount, Owner, PodRef, PodSpec

LAYOUT = "v1"
FIRST_REVISION = 1
GUEST_KITS = "guest"
CLEANING_ROLES = ("prune", "remove", "survey")
HELPER_LIMITS = Limits(cpu=0.5, memory_mib=256, disk_mib=64)

# A workload may have taken the permissions off its own folders.
PRELUDE = """set -eu
discard() { [ ! -e "$1" ] || { chmod -R u+rwX "$1" || true; rm -rf "$1"; }; }
"""
SEED = """mkdir -p "$STORE/$1" && cd "$STORE/$1"
[ ! -d "$2" ] || exit 0
discard "$2.part" && mkdir "$2.part"
if [ "$3" = files ]; then
    tar -xzf "$FILES/seed.tar.gz" -C "$2.part"
else
    chmod -R u+rX "$WORKSPACE" 2>/dev/null || true
    cp -a "$WORKSPACE/." "$2.part"
fi
mv "$2.part" "$2"
"""
COPY = """[ ! -d "$1" ] || exit 0
discard "$1.part" && mkdir "$1.part"
cp -RPp "$SOURCE/." "$1.part"
mv "$1.part" "$1"
"""
PRUNE = """for entry in [0-9]*; do
    if [ -e "$entry" ] && [ "$entry" != "$1" ] && [ "${entry%.part}" -le "$2" ]; then discard "$entry"; fi
done
"""
SURVEY = """cd "$STORE"
for entry in "$1"/*/[0-9]*; do [ ! -d "$entry" ] || echo "$entry"; done | tail -n "+$2" | head -n "$3"
echo end
"""
REMOVE = 'discard "$1"'
TRY_OUT = ": >.kimo-trial && rm .kimo-trial"


def workspace(owner_id: str, revision: int) -> Mount:
    return Mount(WORKSPACE_VARIABLE, f"{LAYOUT}/{owner_id}/{revision}")


def image_volumes(owner_id: str) -> str:
    """Return where the store keeps what an environment has written to its image's VOLUME folders."""
    return f"{LAYOUT}/{owner_id}/image-volumes"


def volume(volume_id: str, size_gib: int = 0) -> Mount:
    return Mount("VOLUME", "", volume=volume_id, size_mib=size_gib * 1024)


@dataclass(frozen=True)
class Storage:
    helper_image: str

    def seed(self, owner: Owner, files: dict[str, str] | None) -> PodSpec:
        """Make the first revision. With no `files`, from a scratch workspace that the caller adds."""
        arguments = [f"{LAYOUT}/{owner.id}", FIRST_REVISION, "scratch" if files is None else "files"]
        packed = None if files is None else {"seed.tar.gz": archive(files)}
        return self._job(PodRef(owner, "seed"), SEED, arguments, Mount("STORE", ""), files=packed)

    def copy(self, owner: Owner, revision: int, source: Mount) -> PodSpec:
        """Make a revision from another workspace."""
        origin = Mount("SOURCE", source.path, read_only=True)
        return self._job(PodRef(owner, "copy", revision), COPY, [revision], _revisions(owner), origin)

    def prune(self, owner: Owner, *, keep: int, up_to: int) -> PodSpec:
        return self._job(PodRef(owner, "prune", up_to), PRUNE, [keep, up_to], _revisions(owner))

    def remove(self, owner: Owner, turn: int = 0) -> PodSpec:
        return self._job(PodRef(owner, "remove", turn), REMOVE, [f"{LAYOUT}/{owner.id}"], Mount("STORE", ""))

    def survey(self, owner: Owner, *, skipping: int, most: int) -> PodSpec:
        """Print the path of each revision of each workspace, and then `end`."""
        everything = Mount("STORE", "", read_only=True)
        return self._job(PodRef(owner, "survey"), SURVEY, [LAYOUT, skipping + 1, most], everything)

    def try_out(self, owner: Owner) -> PodSpec:
        """Write to a new volume. Most storage classes make one only when a pod first asks for it."""
        return self._job(PodRef(owner, "trial"), TRY_OUT, [], volume(owner.id))

    def _job(
        self, ref: PodRef, script: str, arguments: list, *mounts: Mount, files: dict[str, bytes] | None = None
    ) -> PodSpec:
        return PodSpec(
            ref=ref,
            image=self.helper_image,
            command=("sh", "-c", PRELUDE + script, ref.role, *map(str, arguments)),
            limits=HELPER_LIMITS,
            mounts=mounts,
            files=files or {},
            is_helper=True,
            restart=False,
            grace_s=1,
        )


def _revisions(owner: Owner) -> Mount:
    return Mount("REVISIONS", f"{LAYOUT}/{owner.id}")
