from django.contrib.auth.models import AnonymousUser
from rest_framework.request import Request

from environments.compat.basic import basic_login
from kimo.core.errors import Unauthenticated
from projects.auth import KeyAuthentication
from projects.models import ApiKey


class KeyInAddress(KeyAuthentication):
    """The plugin has no setting for a key, but sends what stands before the @ of its address as Basic."""

    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey]:
        if found := super().authenticate(request):
            return found
        raise Unauthenticated("Put an API key in the plugin's address: http://ctfd:KEY@HOST/ctfd.")

    def secret_of(self, request: Request) -> str | None:
        if login := basic_login(request):
            user, password = login
            return password or user
        return super().secret_of(request)
