"""The user that a container runs as, from its template and from its image's USER, passwd and group."""

from typing import NamedTuple

from environments.runtime import passwd
from environments.runtime.local.containers.ids import COUNT
from environments.runtime.local.containers.images import Image
from environments.runtime.local.engine import CannotStart


class Account(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...] = ()


def find(image: Image, uid: int | None) -> Account:
    """Return the account with that id, or with None, the one that the image names, as Docker does."""
    user, _, group = (image.config.user or "0" if uid is None else f"{uid}:{uid}").partition(":")
    users, groups = passwd.users(image.passwd), passwd.groups(image.group)
    entry = next((each for each in users if user in (each[0], each[2])), None)
    account = Account(
        _number(user, users, "user"),
        _number(group or (entry[3] if entry else "0"), groups, "group"),
        tuple(int(each[2]) for each in groups if entry and entry[0] in each[3].split(",")),
    )
    if max(account.uid, account.gid, *account.groups) >= COUNT:
        raise CannotStart(f"The user {user} has an id above {COUNT - 1}, the highest in a container here")
    return account


def _number(name: str, entries: list[list[str]], noun: str) -> int:
    if passwd.is_id(name):
        return int(name)
    if (number := ({"root": "0"} | {each[0]: each[2] for each in entries}).get(name)) is None:
        raise CannotStart(f"The image is to run as the {noun} {name[:50]!r}, which it does not have")
    return int(number)
