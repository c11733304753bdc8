"""Access tokens for E2B_SANDBOX_URL. Each is valid for one sandbox, until its API key is revoked."""

from django.conf import settings
from django.contrib.auth.models import AnonymousUser
from django.utils.crypto import constant_time_compare, salted_hmac
from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request

from kimo.core.errors import Unauthenticated
from projects.keys import get_usable_keys
from projects.models import ApiKey

SANDBOX_HEADER = "E2b-Sandbox-Id"


def make_token(session_id: str, key_id: str, secret_key: str | None = None) -> str:
    """Return the access token for a sandbox and an API key: the key's id, a dot, and an HMAC of both ids."""
    proof = salted_hmac("kimo.e2b", repr([session_id, key_id]), secret_key, algorithm="sha256")
    return f"{key_id}.{proof.hexdigest()}"


def get_live_key(key_id: str) -> ApiKey:
    if key := get_usable_keys().filter(pk=key_id).first():
        return key
    raise Unauthenticated("The key that connected to this sandbox has expired or been revoked. Use another.")


class AccessTokenAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey]:
        token = request.headers.get("X-Access-Token", "")
        key_id = token.partition(".")[0]
        sandbox, secret_keys = request.headers.get(SANDBOX_HEADER, ""), (None, *settings.SECRET_KEY_FALLBACKS)
        if not any(constant_time_compare(token, make_token(sandbox, key_id, each)) for each in secret_keys):
            raise Unauthenticated("Send the X-Access-Token that came with this sandbox.")
        return AnonymousUser(), get_live_key(key_id)
