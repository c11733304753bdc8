"""Lets a helper pod or a restore that starts as root act as the owner of its workspace."""

import os

PR_SET_KEEPCAPS = 8
CAPABILITY_VERSION = 0x20080522
# The bits of CHOWN, DAC_OVERRIDE, FOWNER and FSETID.
FILE_CAPABILITIES = 0b11011


def become_workspace_owner() -> None:
    """Change from root to the workspace's owner, who then owns new files. Any file can still be read.

    Call this before a thread is started, since each thread has its own capabilities. Raises OSError.
    """
    status = os.stat(os.environ["WORKSPACE"])
    become(status.st_uid, status.st_gid)


def become(uid: int, gid: int) -> None:
    """Change from root to that user, but keep root's rights to files. Any other process stays as it is."""
    if os.geteuid() != 0 or uid == 0:
        return
    import ctypes  # Imported late, since every guest loads this module.

    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(PR_SET_KEEPCAPS, ctypes.c_ulong(1))
    try:
        os.setgid(gid)
        os.setuid(uid)
    except PermissionError:  # Without user namespaces, the helper of a root session may only read and remove.
        return
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
    effective_and_permitted = (ctypes.c_uint32 * 6)(FILE_CAPABILITIES, FILE_CAPABILITIES)
    if libc.capset(header, effective_and_permitted):
        raise OSError(ctypes.get_errno(), "The capabilities to read every user's files cannot be kept")
