"""Authenticates the calls to E2B_SANDBOX_URL, by a token that came with the sandbox."""

from django.contrib.auth.models import AnonymousUser
from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request

from environments.workloads import access_tokens
from environments.workloads.access_tokens import TokenPurpose
from kimo.core.errors import Unauthenticated
from projects.keys import get_usable_keys
from projects.models import ApiKey

SANDBOX_HEADER = "E2b-Sandbox-Id"


def get_live_key(key_id: str) -> ApiKey:
    """Return the API key with this id. Raises Unauthenticated if it can no longer be used."""
    if key := get_usable_keys().filter(pk=key_id).first():
        return key
    raise Unauthenticated("The key that this token was made for has expired or been revoked. Use another.")


class AccessTokenAuthentication(BaseAuthentication):
    header, purpose = "X-Access-Token", TokenPurpose.GUEST

    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey] | None:
        """Return the key of the request's token. Raises Unauthenticated unless that is for its sandbox."""
        sandbox_id, token = request.headers.get(SANDBOX_HEADER, ""), request.headers.get(self.header, "")
        if key_id := access_tokens.verify(self.purpose, sandbox_id, token):
            return AnonymousUser(), get_live_key(key_id)
        raise Unauthenticated(f"Send the {self.header} that came with this sandbox.")


class TrafficTokenAuthentication(AccessTokenAuthentication):
    """Accepts the weaker token that opens a sandbox's ports. List it before AccessTokenAuthentication."""

    header, purpose = "E2B-Traffic-Access-Token", TokenPurpose.TRAFFIC

    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey] | None:
        return super().authenticate(request) if self.header in request.headers else None
