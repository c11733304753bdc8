"""Finds the user that a container runs as, from its template and its image's USER, passwd and group."""

from typing import NamedTuple

from environments.runtime import passwd
from environments.runtime.local.containers.ids import ID_COUNT
from environments.runtime.local.containers.images import UnpackedImage
from environments.runtime.local.engine import CannotStart


class Account(NamedTuple):
    uid: int
    gid: int
    groups: tuple[int, ...] = ()


def resolve_account(image: UnpackedImage, uid: int | None) -> Account:
    """Return the user and group ids for `uid`, or if that is None, for the image's USER, as Docker does.

    Raises `CannotStart` if the image lacks a name that it uses, or an id is beyond the mapped range.
    """
    user, _, group = (image.config.user or "0" if uid is None else f"{uid}:{uid}").partition(":")
    users, groups = passwd.parse_users(image.passwd), passwd.parse_groups(image.group)
    entry = next((each for each in users if user in (each[0], each[2])), None)
    account = Account(
        _resolve_id(user, users, "user"),
        _resolve_id(group or (entry[3] if entry else "0"), groups, "group"),
        tuple(int(each[2]) for each in groups if entry and entry[0] in each[3].split(",")),
    )
    if max(account.uid, account.gid, *account.groups) >= ID_COUNT:
        raise CannotStart(f"The user {user} has an id above {ID_COUNT - 1}, the highest in a container here")
    return account


def _resolve_id(name: str, entries: list[list[str]], noun: str) -> int:
    """Return the id for a name or number, from passwd or group `entries`, or raise `CannotStart`."""
    if passwd.is_id(name):
        return int(name)
    if (number := ({"root": "0"} | {each[0]: each[2] for each in entries}).get(name)) is None:
        raise CannotStart(f"The image is to run as the {noun} {name[:50]!r}, which it does not have")
    return int(number)
