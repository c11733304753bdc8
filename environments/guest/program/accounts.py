"""Finds the pod's users in its /etc/passwd, and lets a guest that is root act as one of them.

A session's guest is started as root wherever its pod has users of its own. It then runs each command, and
makes each file call, with the rights of the user that Kimo names, or else of the pod's default user.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from . import credentials
from .wire import CallError

# Set by the runtime if this process has been started as root for a pod of another user. See `runtime.spec`.
DEFAULT_USER_VARIABLE = "KIMO_DEFAULT_USER"
# This name means the default user, unless the image has another account of that name that can be used.
DEFAULT_NAME = "user"
MAX_TABLE_BYTES = 2**20

_current = threading.local()


class UserAccount(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...] | None = None
    """None if these are the guest's own ids, so that nothing has to change."""
    name: str = ""
    """Empty for the default user, whose variables and home are the pod's."""
    home: str = ""


def _read_declared_ids() -> list[int]:
    """Return the default user's uid, gid and further groups, or nothing if this process is that user."""
    text = os.environ.get(DEFAULT_USER_VARIABLE, "") if os.geteuid() == 0 else ""
    return [int(word) for word in text.split(":") if word]


DECLARED_IDS = _read_declared_ids()
DEFAULT_IDS = DECLARED_IDS[:2] or [os.geteuid(), os.getegid()]
CAN_SWITCH = bool(DECLARED_IDS) or credentials.can_change_user()


def find(name: str) -> UserAccount:
    """Return the named user's account, or for "" the default user's. Raises if it cannot be used."""
    if not (name or DECLARED_IDS):
        return UserAccount(DEFAULT_IDS[0], DEFAULT_IDS[1])
    users = [*_read_table("/etc/passwd", 7), ["root", "x", "0", "0", "", "/root", ""]]
    entry = next((each for each in users if each[0] == name and each[3].isdecimal()), None)
    if name == DEFAULT_NAME and not (entry and CAN_SWITCH):
        return find("")
    if not name:
        own_name = next((each[0] for each in users if int(each[2]) == DEFAULT_IDS[0]), "")
        return UserAccount(DEFAULT_IDS[0], DEFAULT_IDS[1], _list_groups(own_name, DEFAULT_IDS[1]))
    if not entry:
        raise CallError("invalid", f"There is no user {name[:50]!r} in this pod's /etc/passwd.")
    if int(entry[2]) == DEFAULT_IDS[0]:
        return find("")
    if not CAN_SWITCH:
        raise CallError("one_user", f"Nothing here can run as {name[:50]!r}")
    return UserAccount(int(entry[2]), int(entry[3]), _list_groups(name, int(entry[3])), name, entry[5] or "/")


def current() -> UserAccount | None:
    """Return the account for which this thread acts, or None outside `acting_as`."""
    return getattr(_current, "account", None)


@contextmanager
def acting_as(account: UserAccount) -> Iterator[None]:
    """Give this thread the account's rights to files during the block. Threads that it starts keep them."""
    _current.account = account
    try:
        if account.groups is None:
            yield
        else:
            with credentials.effective_ids(account.uid, account.gid, account.groups):
                yield
    finally:
        _current.account = None


def for_any_user(call: Callable[..., None]) -> Callable[..., None]:
    """Return the call with one more argument, `user`, with whose rights it is made."""

    def call_as(*leading: Any, user: str = "", **arguments: Any) -> None:
        with acting_as(find(user)):
            call(*leading, **arguments)

    return call_as


def adapt_environment(env: dict[str, str], account: UserAccount) -> dict[str, str]:
    """Return the pod's variables as the account gets them.

    The default user can write to the workspace, so no other user looks for programs there, or installs there.
    """
    if not account.name:
        return env
    workspaces = tuple(f"{env[name]}/" for name in ("WORKSPACE", "WORKSPACE_ALIAS") if name in env)
    folders = env.get("PATH", os.defpath).split(":")
    path = ":".join(each for each in folders if each[:1] == "/" and not f"{each}/".startswith(workspaces))
    env = env | {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
    env["PATH"] = path or os.defpath
    if env.get("NPM_CONFIG_PREFIX", "").startswith(workspaces):
        del env["NPM_CONFIG_PREFIX"]
    # The local runtime has pip install into $HOME, where no other user would find what root has installed.
    return {"PIP_USER": "0"} | env if account.uid == 0 else env


def claim_workspace() -> None:
    """Give the default user the workspace's folder if a kubelet has made it, and it is therefore root's.

    Whoever reads the workspace after the pod has ended can then tell that user's files from root's.
    """
    with suppress(OSError, KeyError):
        if DECLARED_IDS and os.stat(workspace := os.environ["WORKSPACE"]).st_uid == 0:
            os.chown(workspace, DEFAULT_IDS[0], -1)


def name_owner(uid: int, gid: int) -> tuple[str, str]:
    """Return the names of a user and a group. An id with no name is "root", "user" or its number."""
    names = []
    for number, default, table in ((uid, DEFAULT_IDS[0], "passwd"), (gid, DEFAULT_IDS[1], "group")):
        entries = _read_table(f"/etc/{table}", 7 if table == "passwd" else 4) if CAN_SWITCH else []
        unlisted = "root" if number == 0 else DEFAULT_NAME if number == default else str(number)
        names.append(next((each[0][:64] for each in entries if int(each[2]) == number), unlisted))
    return names[0], names[1]


def _list_groups(name: str, gid: int) -> tuple[int, ...]:
    """Return the user's groups: its own, those that list it, and those that the runtime gives every user."""
    listed = (int(each[2]) for each in _read_table("/etc/group", 4) if name and name in each[3].split(","))
    return tuple(sorted({gid, *listed, *DECLARED_IDS[2:]}))


def _read_table(path: str, fields: int) -> list[list[str]]:
    """Return the valid lines of /etc/passwd or /etc/group. The image's C library cannot be asked."""
    try:
        status = os.stat(path)
        return _parse_table(path, fields, (status.st_ino, status.st_ctime_ns, status.st_size))
    except OSError:
        return []


@functools.lru_cache(maxsize=4)
def _parse_table(path: str, fields: int, version: object) -> list[list[str]]:
    """Return the lines that have that many fields and an id, split up. `version` only expires the cache."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        rows = [line.split(":") for line in os.fsdecode(file.read(MAX_TABLE_BYTES) or b"").splitlines()]
    return [row for row in rows if len(row) == fields and row[2].isdecimal() and len(row[2]) < 10]
