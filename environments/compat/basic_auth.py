import base64
from contextlib import suppress

from rest_framework.request import Request


def read_basic_auth(request: Request) -> tuple[str, str] | None:
    """Return the user and password of the request's HTTP Basic header, or None if it has no valid one."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(credentials).decode(errors="replace").partition(":")
            return user, password
    return None
