"""Makes a POST with an Idempotency-Key take effect only once."""

import json
from collections.abc import Callable

from django.db import transaction
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.encoders import JSONEncoder

from kimo.core import crypto
from kimo.core.errors import Invalid
from kimo.core.models import IdempotentRequest

HEADER = "Idempotency-Key"
MAX_LENGTH = 255


def run_once(request: Request, handle: Callable[[], Response]) -> Response:
    """Run `handle` and store its response, or return the stored response if the key has been used.

    The record commits together with the work, so a crash or an error leaves neither, and a concurrent repeat
    waits on the primary key. Raises Invalid if the key was used for a different request.
    """
    # A response may hold a new secret, so it is sealed with the caller's own, which the database lacks.
    context, request_fingerprint = _sealing_context(request), fingerprint(request)
    with transaction.atomic():
        record, is_first = IdempotentRequest.objects.get_or_create(
            key_digest=crypto.digest(context), defaults={"fingerprint": request_fingerprint}
        )
        if is_first:
            response = handle()
            body = json.dumps(response.data, cls=JSONEncoder)
            record.sealed_answer = crypto.seal([response.status_code, body], context)
            record.save(update_fields=["sealed_answer"])
            # Plain data, as in a replay, makes `?wait` reload the object, which may change after the commit.
            response.data = json.loads(body)
            return response
    if record.fingerprint != request_fingerprint:
        raise Invalid.field(HEADER, "This key was already used for a different request.")
    status, body = crypto.unseal(record.sealed_answer, context)
    return Response(json.loads(body), status=status, headers={"Idempotent-Replayed": "true"})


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
