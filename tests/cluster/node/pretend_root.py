"""Runs a command so that each call which changes an owner or a user succeeds, and does nothing.

A user namespace that an ordinary user makes has one user in it, but buildah and package managers expect
many. This is a seccomp filter, and gives no right. It is run by its source, with the standard library alone.
"""

import ctypes
import os
import struct
import sys

# Each entry has the audit architecture, and the numbers of chown, mknod, setuid and related calls.
CALLS = {
    "x86_64": (0xC000003E, [92, 93, 94, 260, 133, 259, 105, 106, 113, 114, 116, 117, 119, 122, 123]),
    "aarch64": (0xC00000B7, [54, 55, 33, 143, 144, 145, 146, 147, 149, 151, 152, 159]),
}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
CALL_OFFSET, ARCHITECTURE_OFFSET = 0, 4
ALLOW, ANSWER_ZERO = 0x7FFF0000, 0x00050000
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PR_SET_NO_NEW_PRIVS = 22, 2, 38


def install() -> None:
    architecture, calls = CALLS[os.uname().machine]
    steps = [
        (LOAD, 0, 0, ARCHITECTURE_OFFSET),
        (JUMP_IF_EQUAL, 0, len(calls) + 1, architecture),
        (LOAD, 0, 0, CALL_OFFSET),
        *((JUMP_IF_EQUAL, len(calls) - index, 0, call) for index, call in enumerate(calls)),
        (RETURN, 0, 0, ALLOW),
        (RETURN, 0, 0, ANSWER_ZERO),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if libc.prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), program):
        sys.exit(f"The seccomp filter cannot be set: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    install()
    os.execvp(sys.argv[1], sys.argv[1:])
else:
    with open(__file__) as source:  # noqa: PTH123
        COMMAND = [sys.executable, "-I", "-S", "-c", source.read()]
