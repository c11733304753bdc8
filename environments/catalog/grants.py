"""What a template may have only if the operator allows it."""

from collections.abc import Iterable

from django.conf import settings

from environments.runtime.spec import USER_ID
from kimo.core.errors import Invalid


def check(user: int | None, capabilities: Iterable[str]) -> None:
    """Raise Invalid for what is not allowed. A local pod's users exist only in its own user namespace."""
    if settings.RUNTIME != "local" and user not in (None, USER_ID, *settings.ALLOWED_USERS):
        raise Invalid.field("user", f"User {user} is not in the operator's KIMO_ALLOWED_USERS.")
    for capability in capabilities:
        if capability not in settings.ALLOWED_CAPABILITIES:
            raise Invalid.field(
                "capabilities", f"{capability} is not in the operator's KIMO_ALLOWED_CAPABILITIES."
            )


def check_lasting_workspace(user: int | None) -> None:
    """Raise Invalid on Kubernetes, where helper pods could neither copy nor remove another user's files."""
    if settings.RUNTIME != "local" and user not in (None, USER_ID):
        raise Invalid.field(
            "template", f"An environment runs as user {USER_ID}. `user` is for instances and sessions."
        )
