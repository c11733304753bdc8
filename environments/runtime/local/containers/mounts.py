"""The node's own mounts. They are in a namespace that ends with the node, so none can be left behind."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from environments.runtime.local.containers import syscalls

# A tmpfs here has two uses. It hides hybrid cgroups, which crun rejects even when it is told to use no
# cgroups. And a container's root user can enter this path, unlike Kimo's home, to find its mounts.
STAGING = Path("/sys/fs/cgroup")
LOCKED_FLAGS = syscalls.NO_SETUID | syscalls.NO_DEVICES | syscalls.NO_EXEC


def enter_namespace() -> None:
    """Move this process into a mount namespace of its own, with an empty STAGING."""
    syscalls.unshare(syscalls.NEW_MOUNT)
    syscalls.mount("none", "/", flags=syscalls.RECURSIVE | syscalls.SLAVE)
    tmpfs(STAGING, "mode=711")


def tmpfs(target: Path, options: str) -> None:
    """Mount a new tmpfs, and create its mount point if need be."""
    target.mkdir(exist_ok=True)
    syscalls.mount("tmpfs", target, "tmpfs", syscalls.NO_DEVICES, options)


def bind(source: Path, target: Path, *, read_only: bool) -> None:
    """Mount a file or a folder at a new path.

    The kernel lets no container undo `read_only` here, as it could for a mount of crun's with SYS_ADMIN.
    """
    if source.is_dir():
        target.mkdir(parents=True)
    else:
        target.touch()
    syscalls.mount(source, target, flags=syscalls.BIND)
    if read_only:
        locked = os.statvfs(target).f_flag & LOCKED_FLAGS
        syscalls.mount("", target, flags=syscalls.REMOUNT | syscalls.BIND | syscalls.READ_ONLY | locked)


def overlay(layers: Sequence[Path], upper: Path, work: Path, target: Path) -> None:
    """Mount `layers`, the lowest first, under the writable folder `upper`."""
    with ExitStack() as opened:

        def fd_path(folder: Path) -> str:
            """Return a short alias for the folder: options must fit in 4 KiB, with no comma or colon."""
            opened.callback(os.close, descriptor := os.open(folder, os.O_PATH))
            return f"/proc/self/fd/{descriptor}"

        lower = ":".join(map(fd_path, dict.fromkeys(reversed(layers))))
        options = f"userxattr,lowerdir={lower},upperdir={fd_path(upper)},workdir={fd_path(work)}"
        target.mkdir()
        # Without `volatile`, each unmount would wait until the whole disk is synced.
        syscalls.mount("overlay", target, "overlay", options=f"{options},volatile")
