import base64
from contextlib import suppress

from rest_framework.request import Request


def basic_login(request: Request) -> tuple[str, str] | None:
    """The user and the password of HTTP Basic, if that is what was sent."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(credentials).decode(errors="replace").partition(":")
            return user, password
    return None
