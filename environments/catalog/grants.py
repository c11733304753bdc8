"""Checks a template's user and capabilities against what the operator allows."""

from collections.abc import Iterable

from django.conf import settings

from environments.runtime.egress import find_private
from environments.runtime.spec import USER_ID
from kimo.core.errors import Forbidden, Invalid


def check_privileges(user: int | None, capabilities: Iterable[str]) -> None:
    """Raise Invalid if the operator's settings do not allow the user id or one of the capabilities.

    The local runtime allows any user, since a pod's users exist only in its own user namespace.
    """
    if settings.RUNTIME != "local" and user not in (None, USER_ID, *settings.ALLOWED_USERS):
        raise Invalid.field("user", f"User {user} is not in the operator's KIMO_ALLOWED_USERS.")
    for name in capabilities:
        if name not in settings.ALLOWED_CAPABILITIES:
            raise Invalid.field("capabilities", f"{name} is not in the operator's KIMO_ALLOWED_CAPABILITIES.")


def check_environment_user(user: int | None) -> None:
    """Raise Invalid if an environment on Kubernetes would run as a user other than the default one.

    Helper pods there could neither copy nor remove that user's files in the persistent workspace.
    """
    if settings.RUNTIME != "local" and user not in (None, USER_ID):
        raise Invalid.field(
            "template", f"An environment runs as user {USER_ID}. `user` is for instances and sessions."
        )


def check_egress(allowed: bool | tuple[str, ...]) -> None:
    """Raise Forbidden if a CIDR has private addresses, which only staff may open."""
    if private := find_private(allowed):
        raise Forbidden(
            f"egress: {private[0]} has private addresses, which only staff can open. Use `true` for the rest."
        )
