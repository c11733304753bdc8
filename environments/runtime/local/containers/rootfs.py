"""Prepares a container's files before it runs: its root, its image's volumes, and its folders' owners."""

import hashlib
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from environments.runtime import passwd
from environments.runtime.local.containers import mounts, paths
from environments.runtime.local.containers.accounts import Account
from environments.runtime.local.containers.ids import IdMap
from environments.runtime.local.containers.images import Image
from environments.runtime.local.disks import discard, used_bytes
from environments.runtime.local.engine import Bind, CannotStart
from kimo.core.storage.disk import Disk

MAX_VOLUMES = 32


@dataclass(frozen=True)
class Root:
    """A container's root folder: its image's layers under a writable one that is new for each run."""

    path: Path
    image: Image
    ids: IdMap

    def mount(self, scratch: Path, owner: int) -> None:
        """Mount it, with its writable layer in `scratch`. The user `owner` may write to `/`."""
        for name in ("upper", "work"):
            (scratch / name).mkdir(parents=True)
        (scratch / "upper").chmod(0o755)
        os.chown(scratch / "upper", self.ids.outside(owner), self.ids.outside(owner))
        mounts.overlay([*map(Path, self.image.layers)], scratch / "upper", scratch / "work", self.path)
        for folder in ("/tmp", "/var/tmp"):
            if not paths.resolve(self.path, folder).exists():
                self.make_folder(folder).chmod(0o1777)

    def write(self, path: str, text: str) -> None:
        """Add or replace a file that belongs to root."""
        paths.write_text(self.path, path, text, self.ids.outside(0))

    def make_folder(self, path: str) -> Path:
        """Add a folder that belongs to root, if it is missing, and return it."""
        return paths.make_folder(self.path, path, self.ids.outside(0))

    def add_account(self, account: Account, home: str) -> None:
        """Give the account a name, a shell and that home, as ssh, git and whoami expect."""
        bash = Path("/bin/bash") if self.image.binds else paths.resolve(self.path, "/bin/bash")
        shell = "/bin/bash" if bash.exists() else "/bin/sh"
        self.write("/etc/passwd", passwd.with_user(self.image.passwd, account.uid, account.gid, home, shell))
        self.write("/etc/group", passwd.with_group(self.image.group, account.gid))

    def send_pip_installs_home(self, search_path: str) -> None:
        """Make the image's pip install into $HOME, which lasts, even for root. A virtualenv is unaffected."""
        for prefix in {PurePosixPath(folder).parent for folder in search_path.split(":")[:100]}:
            has_pip, *has_own_rules = (
                paths.resolve(self.path, f"{prefix}/{name}").exists()
                for name in ("bin/pip3", "pyvenv.cfg", "pip.conf")
            )
            if has_pip and not any(has_own_rules):
                self.write(f"{prefix}/pip.conf", "[install]\nuser = true\n")

    def keep_volumes(self, store: Path, service: str, limit_mib: int, disk: Disk) -> Iterator[Bind]:
        """Yield a bind for each VOLUME of the image. Its folder in `store` begins as the image's own."""
        for folder in sorted({os.path.normpath(f"/{each}") for each in self._volumes()}):
            kept = store / hashlib.sha256(f"{service}:{folder}".encode()).hexdigest()[:16]
            if not kept.exists():
                discard(draft := kept.with_suffix(".part"))
                source = self.make_folder(folder)
                needed, used = (used_bytes([each]).get(each, 0) for each in (source, store))
                if needed + used > limit_mib * 2**20:
                    raise CannotStart(
                        f"The image's volumes need more disk than its tier has, {limit_mib} MiB"
                    )
                if needed > max(disk.bytes_above_reserve(), 2**20):
                    raise OSError(f"The disk of {disk.setting} has no room for the image's volumes")
                _run("cp", "-a", "--", source, draft)
                draft.rename(kept)
            yield Bind("", kept, folder, read_only=False)

    def _volumes(self) -> list[str]:
        if len(volumes := [each.strip("/") for each in self.image.config.volumes or ()]) > MAX_VOLUMES:
            raise OSError(f"The image has more than {MAX_VOLUMES} volumes")
        return [each for each in volumes if os.path.normpath(f"/{each}") != "/"]


def hand_over(folder: Path, account: Account, ids: IdMap) -> None:
    """Give the account what the owner of the top folder has in it, unless it is that owner already."""
    owner, user = folder.stat().st_uid, ids.outside(account.uid)
    if owner != user:
        # The top folder changes last, so this is done again if it is cut off. No link is followed.
        _run("chown", "-hRP", f"--from=+{owner}", f"+{user}:+{ids.outside(account.gid)}", "--", folder)


def _run(*command: str | Path) -> None:
    if (done := subprocess.run(command, capture_output=True, text=True, errors="replace")).returncode:
        raise OSError(done.stderr.strip().rpartition(": ")[2])
