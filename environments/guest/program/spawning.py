"""Starts a command's process as its user."""

import fcntl
import os
import subprocess
import termios
from contextlib import suppress

from . import accounts, credentials
from .accounts import UserAccount

SHELL = "/bin/sh"  # By its full path, since a caller may have changed $PATH.


def spawn(
    account: UserAccount,
    argv: list[str],
    env: dict[str, str],
    cwd: str,
    streams: list[int],
    *,
    has_terminal: bool,
) -> subprocess.Popen[bytes]:
    """Start and return a child in a session of its own, on these three descriptors. Raises as Popen does."""
    changes_user = account.groups is not None
    keeps_capabilities = changes_user and not account.name and bool(credentials.AMBIENT)
    if changes_user:
        _check_access(account, cwd)
        for descriptor in set(streams):
            with suppress(OSError):  # Only its owner can open a stream again, as /dev/stdout or by `tty`.
                os.fchown(descriptor, account.uid, -1)
    if keeps_capabilities:
        credentials.keep_capabilities_in_children()

    def prepare_child() -> None:
        if keeps_capabilities:
            credentials.restore_ambient_capabilities()
        if has_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    return subprocess.Popen(
        argv,
        executable=SHELL if argv[0] == "sh" and os.path.exists(SHELL) else None,
        stdin=streams[0],
        stdout=streams[1],
        stderr=streams[2],
        env=env,
        cwd=cwd,
        start_new_session=True,
        preexec_fn=prepare_child if has_terminal or keeps_capabilities else None,
        user=account.uid if changes_user else None,
        group=account.gid if changes_user else None,
        extra_groups=account.groups,
    )


def _check_access(account: UserAccount, cwd: str) -> None:
    """Raise OSError unless the account may enter the folder. Popen enters it while it is still root."""
    try:
        with accounts.acting_as(account):
            os.stat(os.path.join(cwd, "."))
    except OSError as error:
        raise OSError(error.errno, error.strerror, cwd) from None
