"""The system calls with which a guest that is root takes on a user's ids, for one thread or for a child."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

CAP_DAC_OVERRIDE, CAP_SETGID, CAP_SETUID, CAP_SYS_PTRACE = 1, 6, 7, 19
PR_SET_KEEPCAPS, PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE = 8, 47, 2
# The numbers of setgroups, setresgid and setresuid. The C library's wrappers would change every thread.
SYSCALLS = {"x86_64": (116, 119, 117), "ppc64le": (81, 169, 164), "s390x": (206, 210, 208)}
GENERIC_SYSCALLS = (159, 149, 147)  # Those of arm64, and of all later architectures.
UNCHANGED = -1


def _read_capabilities(label: bytes) -> frozenset[int]:
    """Return the numbers of the capabilities in one of this process's sets, such as b"CapEff"."""
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        mask = next((int(line.split()[1], 16) for line in status if line.startswith(label)), 0)
        return frozenset(bit for bit in range(64) if mask >> bit & 1)
    return frozenset()


EFFECTIVE = _read_capabilities(b"CapEff")
# Only where the runtime says that they are the default user's, since another may give root ambient ones.
AMBIENT = _read_capabilities(b"CapAmb") if os.environ.get("KIMO_KEEPS_AMBIENT") else frozenset()


def can_change_user() -> bool:
    """Return whether this process is root, may change its ids, and is in a namespace that has others."""
    with suppress(OSError), open("/proc/self/uid_map", "rb") as ranges:
        id_count = sum(int(line.split()[2]) for line in ranges)
        return os.geteuid() == 0 and {CAP_SETGID, CAP_SETUID} <= EFFECTIVE and id_count > 1
    return False


@contextmanager
def effective_ids(uid: int, gid: int, groups: Sequence[int]) -> Iterator[None]:
    """Give this thread these effective ids during the block, and unless `uid` is 0, no capabilities.

    Its real and saved user stay root, so the user's processes can neither signal nor trace it.
    """
    own_gid, own_groups = os.getegid(), os.getgroups()
    try:
        _set_groups(gid, groups)
        _syscall(2, UNCHANGED, uid, UNCHANGED)
        yield
    finally:
        _syscall(2, UNCHANGED, 0, UNCHANGED)
        _set_groups(own_gid, own_groups)


@contextmanager
def as_owner_of(pid: int) -> Iterator[None]:
    """Let this thread read the process's variables and descriptors in /proc, during the block.

    Without CAP_SYS_PTRACE, which Kubernetes's `baseline` forbids, even root may do so only as its owner.
    """
    owner = None
    with suppress(OSError):
        if os.geteuid() == 0 and CAP_SETUID in EFFECTIVE and CAP_SYS_PTRACE not in EFFECTIVE:
            owner = os.stat(f"/proc/{pid}")
    if not owner:
        yield
        return
    gid, uid = _libc().setfsgid(owner.st_gid), _libc().setfsuid(owner.st_uid)
    try:
        yield
    finally:
        _libc().setfsuid(uid)
        _libc().setfsgid(gid)


def keep_capabilities_in_children() -> None:
    """Let this thread's children keep their permitted capabilities from a change of user until they exec."""
    _prctl(PR_SET_KEEPCAPS, 1)


def restore_ambient_capabilities() -> None:
    """Give a child the template's `capabilities` again, after its change of user has cleared them."""
    for capability in AMBIENT:
        _prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, capability)


def _set_groups(gid: int, groups: Sequence[int]) -> None:
    """Set this thread's effective group and its further groups."""
    import ctypes

    array = (ctypes.c_uint32 * len(groups))(*groups)
    _syscall(0, len(groups), ctypes.addressof(array))
    _syscall(1, UNCHANGED, gid, UNCHANGED)


def _syscall(index: int, *arguments: int) -> None:
    """Make the system call that has this index in SYSCALLS. Raises OSError."""
    _call("syscall", SYSCALLS.get(os.uname().machine, GENERIC_SYSCALLS)[index], *arguments)


def _prctl(option: int, first: int, second: int = 0) -> None:
    _call("prctl", option, first, second, 0, 0)


def _call(function: str, *arguments: int) -> None:
    """Call a function of the C library with long integers. Raises OSError if it fails."""
    import ctypes

    if getattr(_libc(), function)(*map(ctypes.c_long, arguments)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _libc() -> Any:
    import ctypes  # Imported late, to save memory and time in a guest that has one user.

    return ctypes.CDLL(None, use_errno=True)
