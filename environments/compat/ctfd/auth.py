from django.contrib.auth.models import AnonymousUser
from rest_framework.request import Request

from environments.compat.basic_auth import read_basic_auth
from kimo.core.errors import Unauthenticated
from projects.auth import KeyAuthentication
from projects.models import ApiKey


class PluginKeyAuthentication(KeyAuthentication):
    """Accepts an API key as HTTP Basic. The plugin has no setting for a key, but its URL can carry one."""

    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey]:
        if user_and_key := super().authenticate(request):
            return user_and_key
        raise Unauthenticated("Put an API key in the plugin's address: http://ctfd:KEY@HOST/ctfd.")

    def get_secret(self, request: Request) -> str | None:
        if credentials := read_basic_auth(request):
            user, password = credentials
            return password or user
        return super().get_secret(request)
