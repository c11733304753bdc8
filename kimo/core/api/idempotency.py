"""Makes a POST with an Idempotency-Key take effect only once."""

import json
from collections.abc import Callable

from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.encoders import JSONEncoder

from kimo.core import crypto
from kimo.core.db import once
from kimo.core.errors import Invalid

HEADER = "Idempotency-Key"
MAX_LENGTH = 255


def run_once(request: Request, handle: Callable[[], Response]) -> Response:
    """Run `handle` and store its response, or return the stored response if the key has been used.

    Raises Invalid if the key was used for a different request.
    """

    def respond() -> tuple[int, str]:
        response = handle()
        headers.update(response.headers)
        return response.status_code, json.dumps(response.data, cls=JSONEncoder)

    headers: dict[str, str] = {}
    request_fingerprint = fingerprint(request)
    first = once.run_once(_sealing_context(request), respond, request_fingerprint)
    if first.fingerprint != request_fingerprint:
        raise Invalid.field(HEADER, "This key was already used for a different request.")
    if first.is_repeat:
        headers["Idempotent-Replayed"] = "true"
    status, body = first.value
    # Plain data makes `?wait` reload the object, which may change after the commit.
    return Response(json.loads(body), status=status, headers=headers)


def fingerprint(request: Request) -> str:
    """Return a digest of the caller, key, path and body, or "" if the request has no Idempotency-Key."""
    if HEADER not in request.headers:
        return ""
    identity = [_sealing_context(request), request.path.rstrip("/"), request.data]
    return crypto.digest(json.dumps(identity, sort_keys=True))


def _sealing_context(request: Request) -> str:
    """Return the caller's secret joined with the Idempotency-Key. Raises Invalid for a bad length."""
    key = request.headers[HEADER].strip()
    if not 0 < len(key) <= MAX_LENGTH:
        raise Invalid.field(HEADER, f"Must be 1 to {MAX_LENGTH} characters long.")
    secret = request.successful_authenticator.get_secret(request)  # type: ignore[union-attr]
    return f"{secret}\n{key}"
