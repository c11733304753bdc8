"""Prepares a container's files before it runs: its root, its image's volumes, and its folders' owners."""

import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from environments.runtime import passwd
from environments.runtime.local.containers import mounts, paths
from environments.runtime.local.containers.accounts import Account
from environments.runtime.local.containers.ids import IdMap
from environments.runtime.local.containers.images import UnpackedImage
from environments.runtime.local.disks import remove_tree, used_bytes
from environments.runtime.local.engine import Bind, CannotStart
from environments.runtime.spec import MAX_IMAGE_VOLUMES
from environments.runtime.storage import image_volume_name
from kimo.core.storage.disk import Disk


@dataclass(frozen=True)
class RootFilesystem:
    """A container's root folder: its image's layers under a writable one that is new for each run."""

    path: Path
    image: UnpackedImage
    ids: IdMap

    def mount(self, scratch: Path, owner: int) -> None:
        """Mount the overlay, with its writable layer in `scratch`.

        The group `owner` may add entries to `/`, but not replace root's, since root runs programs from there.
        """
        for name in ("upper", "work"):
            (scratch / name).mkdir(parents=True)
        os.chown(scratch / "upper", self.ids.to_host(0), self.ids.to_host(owner))
        (scratch / "upper").chmod(0o1775 if owner else 0o755)
        mounts.overlay([*map(Path, self.image.layers)], scratch / "upper", scratch / "work", self.path)
        for folder in ("/tmp", "/var/tmp"):
            if not paths.resolve(self.path, folder).exists():
                self.make_folder(folder).chmod(0o1777)

    def write(self, path: str, text: str) -> None:
        """Add or replace a file that belongs to root."""
        paths.write_text(self.path, path, text, self.ids.to_host(0))

    def make_folder(self, path: str) -> Path:
        """Add a folder that belongs to root, if it is missing, and return it."""
        return paths.make_folder(self.path, path, self.ids.to_host(0))

    def add_account(self, account: Account, home: str) -> None:
        """Give the account a name, a shell and that home, as ssh, git and whoami expect."""
        bash = Path("/bin/bash") if self.image.binds else paths.resolve(self.path, "/bin/bash")
        shell = "/bin/bash" if bash.exists() else "/bin/sh"
        self.write("/etc/passwd", passwd.with_user(self.image.passwd, account.uid, account.gid, home, shell))
        self.write("/etc/group", passwd.with_group(self.image.group, account.gid))

    def default_pip_to_user(self, search_path: str) -> None:
        """Make the image's pip install into the persistent $HOME, even as root. Virtualenvs are unchanged."""
        for prefix in {PurePosixPath(folder).parent for folder in search_path.split(":")[:100]}:
            has_pip, *overrides = (
                paths.resolve(self.path, f"{prefix}/{name}").exists()
                for name in ("bin/pip3", "pyvenv.cfg", "pip.conf")
            )
            if has_pip and not any(overrides):
                self.write(f"{prefix}/pip.conf", "[install]\nuser = true\n")

    def persist_volumes(self, store: Path, service: str, limit_mib: int, disk: Disk) -> Iterator[Bind]:
        """Yield a bind for each VOLUME of the image, to a folder in `store` that is copied from it once.

        Raises OSError if the copy would exceed `limit_mib` or the free disk space.
        """
        for folder in sorted({os.path.normpath(f"/{each}") for each in self._volume_paths()}):
            volume = store / image_volume_name(service, folder)
            if not volume.exists():
                remove_tree(draft := volume.with_suffix(".part"))
                source = self.make_folder(folder)
                needed, used = (used_bytes([each]).get(each, 0) for each in (source, store))
                if needed + used > limit_mib * 2**20:
                    raise CannotStart(
                        f"The image's volumes need more disk than its tier has, {limit_mib} MiB"
                    )
                if needed > max(disk.bytes_above_reserve(), 2**20):
                    raise OSError(f"The disk of {disk.setting} has no room for the image's volumes")
                _run("cp", "-a", "--", source, draft)
                draft.rename(volume)
            yield Bind("", volume, folder, read_only=False)

    def _volume_paths(self) -> list[str]:
        """Return the image's VOLUME paths other than `/`. Raises OSError if there are too many."""
        if len(volumes := [each.strip("/") for each in self.image.config.volumes or ()]) > MAX_IMAGE_VOLUMES:
            raise OSError(f"The image has more than {MAX_IMAGE_VOLUMES} volumes")
        return [each for each in volumes if os.path.normpath(f"/{each}") != "/"]


def transfer_ownership(folder: Path, account: Account, ids: IdMap) -> None:
    """Chown to the account everything under `folder` that belongs to the folder's present owner."""
    owner, user = folder.stat().st_uid, ids.to_host(account.uid)
    if owner != user:
        # The top folder changes last, so this is done again if it is cut off. No link is followed.
        _run("chown", "-hRP", f"--from=+{owner}", f"+{user}:+{ids.to_host(account.gid)}", "--", folder)


def _run(*command: str | Path) -> None:
    """Run a command, and raise OSError with the end of its error message if it fails."""
    if (done := subprocess.run(command, capture_output=True, text=True, errors="replace")).returncode:
        raise OSError(done.stderr.strip().rpartition(": ")[2])
