"""DRF's authentication and permission classes for API keys."""

from typing import Any

from django.contrib.auth.models import AnonymousUser
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework.authentication import BaseAuthentication
from rest_framework.permissions import SAFE_METHODS, BasePermission
from rest_framework.request import Request

from kimo.core.errors import Forbidden, Unauthenticated
from projects.access import find_key
from projects.models import ApiKey, Member


class KeyAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey] | None:
        """Return the request's key, or None if it sends none. Raises Unauthenticated for an unusable key."""
        if not (secret := self.get_secret(request)):
            return None
        if key := find_key(secret):
            return AnonymousUser(), key
        raise Unauthenticated("This API key is unknown or has been revoked.")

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
    """Requires an API key. A key with `only` set is forbidden unless the view's `open_to` lists that."""

    def has_permission(self, request: Request, view: Any) -> bool:
        if not isinstance(key := request.auth, ApiKey):
            return False
        if key.only and key.only not in getattr(view, "open_to", ()):
            raise Forbidden(f"This key is only for its project's {key.only}.")
        return self.allows(key, request.method in SAFE_METHODS)

    def allows(self, key: ApiKey, is_read_only: bool) -> bool:
        return True


class IsStaff(HasKey):
    message = "Only a staff key may do this."

    def allows(self, key: ApiKey, is_read_only: bool) -> bool:
        return key.staff


class IsOwner(HasKey):
    message = "Only an owner's key may do this."

    def allows(self, key: ApiKey, is_read_only: bool) -> bool:
        return key.role == Member.Role.OWNER


class ProjectKeysOnlyRead(HasKey):
    message = "A key for one project cannot change what the whole organization shares."

    def allows(self, key: ApiKey, is_read_only: bool) -> bool:
        return is_read_only or key.project_id is None


class NoProjectKeys(HasKey):
    message = "A key for one project cannot do this."

    def allows(self, key: ApiKey, is_read_only: bool) -> bool:
        return key.project_id is None
