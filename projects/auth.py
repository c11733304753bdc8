"""DRF's authentication and permission classes for API keys."""

from typing import Any

from django.contrib.auth.models import AnonymousUser
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import SAFE_METHODS, BasePermission
from rest_framework.request import Request

from kimo.core.errors import Forbidden, Unauthenticated
from projects import keys
from projects.access import MinRole, Scope
from projects.models import ApiKey, Member


class KeyAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey] | None:
        """Return the request's key, or None if it sends none. Raises Unauthenticated for an unusable key."""
        if not (secret := self.get_secret(request)):
            return None
        if key := self.find_key(secret):
            keys.record_use([key])
            return AnonymousUser(), key
        raise Unauthenticated("This API key is unknown, has expired or has been revoked.")

    def find_key(self, secret: str) -> ApiKey | None:
        return keys.find_key(secret)

    def get_secret(self, request: Request) -> str | None:
        """Return the bearer token in the request's Authorization header, or None."""
        match request.headers.get("Authorization", "").split():
            case [scheme, secret] if scheme.lower() == "bearer":
                return secret
        return None


class KeyScheme(OpenApiAuthenticationExtension):
    target_class = KeyAuthentication
    name = "ApiKey"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


class HasKey(BasePermission):
    """Requires an API key with a role. The view can let in keys with `only`, and keys of the role `user`."""

    to_read = to_write = MinRole.PROJECT_MEMBER

    def has_permission(self, request: Request, view: Any) -> bool:
        if not isinstance(key := request.auth, ApiKey):
            return False
        if key.only and key.only not in getattr(view, "open_to", ()):
            raise Forbidden(f"This key is only for its project's {key.only}.")
        if key.role == Member.Role.USER:
            if view.action not in getattr(view, "user_actions", ()):
                raise Forbidden("The role `user` may only use its own environments.")
            return True
        return Scope.for_key(key).has_role(self.to_read if request.method in SAFE_METHODS else self.to_write)


class IsStaff(HasKey):
    message = "Only a staff key may do this."
    to_read = to_write = MinRole.STAFF


class IsOwner(HasKey):
    message = "Only an owner's key may do this."
    to_read = to_write = MinRole.OWNER


class ProjectKeysOnlyRead(HasKey):
    message = "A key that is limited to projects cannot change what the whole organization shares."
    to_write = MinRole.MEMBER


class NoProjectKeys(HasKey):
    message = "A key that is limited to projects cannot do this."
    to_read = to_write = MinRole.MEMBER
