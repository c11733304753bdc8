"""The scope of the person who is logged in to the console."""

from typing import Any

from django.http import HttpRequest

from projects.access import MinRole, Scope


def get_user_scope(request: Any) -> Scope:
    """Return the logged-in user's scope, or an empty one. It is cached on the request."""
    if not hasattr(request, "user_scope"):
        request.user_scope = Scope.for_user(request.user, request.session.session_key)
    return request.user_scope


def forget_user_scope(request: HttpRequest) -> None:
    """Drop the cached scope, after an action that may have changed the user's own access."""
    request.__dict__.pop("user_scope", None)


def scope_of(request: HttpRequest, role: MinRole, *permissions: str) -> Scope:
    """Return the user's scope, cut to where they have `role` unless staff with one of `permissions`."""
    scope = get_user_scope(request)
    if scope.staff and any(map(request.user.has_perm, permissions)):
        return scope
    return scope.with_role(role)
