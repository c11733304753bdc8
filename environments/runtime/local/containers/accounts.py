"""The user that a container runs as, from its template and from its image's USER, passwd and group."""

from typing import NamedTuple

from environments.runtime.local.containers.ids import COUNT
from environments.runtime.local.containers.images import Image
from environments.runtime.local.engine import CannotStart
from environments.runtime.spec import USER_NAME

NO_SHELLS = ("", "nologin", "false")


class Account(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...] = ()


def find(image: Image, uid: int | None) -> Account:
    """Return the account with that id, or with None, the one that the image names, as Docker does."""
    user, _, group = (image.config.user or "0" if uid is None else f"{uid}:{uid}").partition(":")
    users, groups = _entries(image.passwd, 7), _entries(image.group, 4)
    entry = next((each for each in users if user in (each[0], each[2])), None)
    account = Account(
        _number(user, users, "user"),
        _number(group or (entry[3] if entry else "0"), groups, "group"),
        tuple(int(each[2]) for each in groups if entry and entry[0] in each[3].split(",")),
    )
    if max(account.uid, account.gid, *account.groups) >= COUNT:
        raise CannotStart(f"The user {user} has an id above {COUNT - 1}, the highest in a container here")
    return account


def passwd_with(image: Image, account: Account, home: str, shell: str) -> str:
    """Return the image's /etc/passwd, changed so that the account has a name, that home, and a shell."""
    users = _entries(image.passwd, 7)
    if not (entry := next((each for each in users if int(each[2]) == account.uid), None)):
        users.append(entry := [_free_name(account.uid, users), "x", *map(str, account[:2]), "", "", ""])
    if not set(home) & set(":\n"):
        entry[5] = home
    if entry[6].rpartition("/")[2] in NO_SHELLS:
        entry[6] = shell
    return _text(users)


def group_with(image: Image, account: Account) -> str:
    """Return the image's /etc/group, changed so that the account's group has a name."""
    groups = _entries(image.group, 4)
    if account.gid not in (int(each[2]) for each in groups):
        groups.append([_free_name(account.gid, groups), "x", str(account.gid), ""])
    return _text(groups)


def _entries(text: str, fields: int) -> list[list[str]]:
    rows = (line.split(":") for line in text.splitlines())
    return [row for row in rows if len(row) == fields and _is_number(row[2])]


def _text(entries: list[list[str]]) -> str:
    return "".join(":".join(entry) + "\n" for entry in entries)


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) <= 10


def _number(name: str, entries: list[list[str]], noun: str) -> int:
    if _is_number(name):
        return int(name)
    if (number := ({"root": "0"} | {each[0]: each[2] for each in entries}).get(name)) is None:
        raise CannotStart(f"The image is to run as the {noun} {name[:50]!r}, which it does not have")
    return int(number)


def _free_name(number: int, entries: list[list[str]]) -> str:
    name = USER_NAME if number else "root"
    return f"{name}{number}" if any(each[0] == name for each in entries) else name
