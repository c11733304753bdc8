"""Checks a template's user and capabilities against what the operator allows."""

from collections.abc import Iterable

from django.conf import settings

from environments.runtime import current, egress
from environments.runtime.kubernetes.own_claims import NO_SHARED_CLAIM
from environments.runtime.kubernetes.users import allows_own_users
from environments.runtime.spec import USER_ID
from kimo.core.errors import Forbidden, Invalid


def check_privileges(user: int | None, capabilities: Iterable[str]) -> None:
    """Raise Invalid if the operator's settings do not allow the user id or one of the capabilities.

    Where pods have users of their own, any user is allowed. Raises RuntimeUnavailable until that is known.
    """
    if user not in (None, USER_ID, *settings.ALLOWED_USERS) and (cause := _why_users_are_shared()):
        raise Invalid.field(
            "user", f"User {user} is not in the operator's KIMO_ALLOWED_USERS, which decides here. {cause}"
        )
    for name in capabilities:
        if name not in settings.ALLOWED_CAPABILITIES:
            raise Invalid.field("capabilities", f"{name} is not in the operator's KIMO_ALLOWED_CAPABILITIES.")


def check_environment(user: int | None) -> None:
    """Raise Invalid if no environment can run here, or none as that user.

    Where pods have no users of their own, helper pods can copy and remove only the default user's files.
    """
    if not current.has_shared_volume():
        message = f"No environment can run, because {NO_SHARED_CLAIM}. Sessions and instances can."
        raise Invalid.field("template", message)
    if user not in (None, USER_ID) and (cause := _why_users_are_shared()):
        message = f"An environment runs as user {USER_ID} here. `user` is for instances and sessions. {cause}"
        raise Invalid.field("template", message)


def _why_users_are_shared() -> str:
    """Return a sentence on why pods have their node's users, or "" if they have their own."""
    if settings.RUNTIME == "local" or allows_own_users(features := current.cluster_features()):
        return ""
    problem = f" ({features.user_namespace_problem})" if features.user_namespace_problem else ""
    return f"Pods on this cluster get neither a user namespace nor a sandbox{problem}."


def check_host_names(allowed: egress.Egress) -> None:
    """Raise Invalid if the egress has a host name, and this cluster has no filter to carry that out."""
    lacks_filter = settings.RUNTIME == "kubernetes" and not settings.KUBERNETES["egress_address"]
    if lacks_filter and (names := egress.parse(allowed).names):
        raise Invalid.field(
            "egress", f"A host name such as {names[0]} needs the operator to set KIMO_EGRESS_ADDRESS."
        )


def check_egress(allowed: egress.Egress) -> None:
    """Raise Forbidden if a CIDR has private addresses, which only staff may open."""
    if private := egress.find_private(allowed):
        raise Forbidden(
            f"egress: {private[0]} has private addresses, which only staff can open. Use `true` for the rest."
        )
