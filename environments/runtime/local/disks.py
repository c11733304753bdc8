"""Creates, measures and removes the folders that workloads write to."""

import asyncio
import os
import shutil
import subprocess
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from environments.runtime.local.engine import CannotStart
from environments.runtime.spec import WORKSPACE_FOLDER
from kimo.core.storage.disk import BYTES_PER_FILE


class VolumeFolders:
    def __init__(self, root: Path, chown: Callable[[Path], None]) -> None:
        self.root, self._chown = root, chown
        self._removals: dict[str, asyncio.Task[None]] = {}

    def create(self, volume_id: str, size_gib: int) -> str | None:
        """Create the volume's folder unless it exists. Return an error message, or None for success."""
        try:
            self.root.mkdir(exist_ok=True)
            if size_gib > (total_gib := shutil.disk_usage(self.root).total / 2**30):
                return f"This machine's disk has only {total_gib:.0f} GiB"
            (self.root / volume_id).mkdir(exist_ok=True)
            self._chown(self.root / volume_id)
        except OSError as error:
            return str(error)
        return None

    def delete(self, volume_id: str) -> None:
        """Begin to remove the volume's folder in a thread, unless that is under way."""
        if volume_id not in self._removals:
            removal = asyncio.to_thread(remove_tree, self.root / volume_id)
            self._removals[volume_id] = asyncio.create_task(removal)
            self._removals[volume_id].add_done_callback(lambda _: self._removals.pop(volume_id))

    def ids(self) -> list[str]:
        return [folder.name for folder in self.root.glob("*")]


def make_mount_points(workspace: Path, paths: Sequence[str]) -> None:
    """Make these folders in the workspace, as its owner's. No process of its pod may be running.

    Each folder's parents must come before it. Raises CannotStart if a file or a link has such a name.
    """
    for path in paths:
        if (folder := workspace / path).is_symlink() or (folder.exists() and not folder.is_dir()):
            raise CannotStart(
                f"A volume cannot be mounted, because {WORKSPACE_FOLDER}/{path} is not a folder"
            )
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)
            os.chown(folder, (status := workspace.stat()).st_uid, status.st_gid)


def used_bytes(folders: Collection[Path]) -> dict[Path, int]:
    """Return the disk that each folder takes, where an empty file counts too. No link is followed."""
    sizes = {}
    # du counts nothing twice, so it must not be given a folder together with one that is inside it.
    for depth in {len(folder.parts) for folder in folders}:
        group = [folder for folder in folders if len(folder.parts) == depth]
        files = _du("--inodes", group)
        for folder, kib in _du("-k", group).items():
            sizes[folder] = max(kib * 1024, files.get(folder, 0) * BYTES_PER_FILE)
    return sizes


def _du(unit: str, folders: Collection[Path]) -> dict[Path, int]:
    """Run `du` with that option, and return its figure for each folder that exists."""
    listing = subprocess.run(["du", "-s", unit, *folders], capture_output=True).stdout
    pairs = (line.split(b"\t", 1) for line in listing.splitlines())
    return {Path(os.fsdecode(folder)): int(amount) for amount, folder in pairs}


def remove_tree(folder: Path) -> None:
    """Remove a folder if it exists, whatever its permissions, following no link. A failure is ignored."""
    if folder.exists():
        try:
            shutil.rmtree(folder)
        except (OSError, RecursionError):  # A workload has locked its folders, or nested them deeply.
            for command in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
                subprocess.run([*command, folder], capture_output=True)
