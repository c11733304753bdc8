"""What the SDK shows at E2B_SANDBOX_URL: good for one sandbox, and for as long as the key that asked."""

from django.contrib.auth.models import AnonymousUser
from django.utils.crypto import constant_time_compare, salted_hmac
from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request

from environments.kinds.sandboxes.models import Session
from kimo.core.errors import Unauthenticated
from projects.access import live_keys
from projects.models import ApiKey

SANDBOX_HEADER = "E2b-Sandbox-Id"


def issue(session: Session, key: ApiKey) -> str:
    return _token(session.pk, key.pk)


def key_in_force(key_id: str) -> ApiKey:
    if key := live_keys().filter(pk=key_id).first():
        return key
    raise Unauthenticated("The key that connected to this sandbox has been revoked. Connect with another.")


class AccessToken(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey]:
        token = request.headers.get("X-Access-Token", "")
        key_id = token.partition(".")[0]
        if not constant_time_compare(token, _token(request.headers.get(SANDBOX_HEADER, ""), key_id)):
            raise Unauthenticated("Send the X-Access-Token that came with this sandbox.")
        return AnonymousUser(), key_in_force(key_id)


def _token(session_id: str, key_id: str) -> str:
    return f"{key_id}.{salted_hmac('kimo.e2b', repr([session_id, key_id]), algorithm='sha256').hexdigest()}"
