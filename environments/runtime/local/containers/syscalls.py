"""Linux system calls that Python 3.11 has no function for. Each raises OSError if it fails."""

import ctypes
import os
import struct

NEW_MOUNT, NEW_UTS, NEW_IPC, NEW_USER, NEW_NET = 0x20000, 0x4000000, 0x8000000, 0x10000000, 0x40000000
READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC = 0x1, 0x2, 0x4, 0x8
REMOUNT, BIND, RECURSIVE, SLAVE = 0x20, 0x1000, 0x4000, 0x80000
DETACH = 2
SET_CHILD_SUBREAPER = 36
SECCOMP_NUMBERS = {"x86_64": 317, "aarch64": 277}

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(namespaces: int) -> None:
    """Move this process into new namespaces."""
    _call("unshare", namespaces)


def set_namespace(descriptor: int) -> None:
    """Move this process into the namespace of that descriptor."""
    _call("setns", descriptor, 0)


def mount(source: object, target: object, kind: str = "", flags: int = 0, options: str = "") -> None:
    """Mount a file system, as mount(2) does. `source` and `target` are paths or text."""
    names = (os.fsencode(str(each)) for each in (source, target, kind))
    _call("mount", *names, ctypes.c_ulong(flags), options.encode())


def unmount(target: object) -> None:
    """Detach a mount with all that is mounted beneath it."""
    _call("umount2", os.fsencode(str(target)), DETACH)


def become_subreaper() -> None:
    """Have orphans among this process's descendants become its children, not those of process 1."""
    _call("prctl", SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def add_seccomp_listener(program: bytes) -> int:
    """Add a BPF program to this process's seccomp filters, and return the descriptor that it reports to."""
    set_filter, allow_speculation, new_listener = 1, 0x4, 0x8
    buffer = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    numbers = (SECCOMP_NUMBERS[os.uname().machine], set_filter, allow_speculation | new_listener)
    return _call("syscall", *map(ctypes.c_long, numbers), header)


def _call(name: str, *arguments: object) -> int:
    """Call the named libc function and return its result. Raises OSError if that is negative."""
    if (result := getattr(_libc, name)(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return int(result)
