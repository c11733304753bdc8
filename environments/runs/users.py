"""Says why a pod cannot run anything as another user."""

from django.conf import settings

from environments.runtime import current


def explain_single_user() -> str:
    """Return the likely reason why a guest has only its own user, as sentences with no final full stop."""
    if settings.RUNTIME == "local":
        found = current.cached_isolation()
        if found.problem:
            return f"This machine runs no containers, because {found.problem}"
        return (
            found.single_user_hint or "Only a session can change user, unless its template's `user` is root"
        )
    if not (features := current.cluster_features()).user_namespaces:
        cause = f" ({features.user_namespace_problem})" if features.user_namespace_problem else ""
        return f"This cluster gives pods neither a user namespace nor a sandbox{cause}, so each has one user"
    return (
        "On Kubernetes, a session can change user only if Kimo knows its user and its command. Give the "
        "template a `user`, and its `command` as a string, which it needs if it has `ports`"
    )
