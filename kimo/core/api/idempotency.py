"""A POST with an Idempotency-Key takes effect once."""

import json
from collections.abc import Callable
from typing import Any

from django.db import transaction
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.encoders import JSONEncoder

from kimo.core import crypto
from kimo.core.errors import Invalid
from kimo.core.models import IdempotentRequest

HEADER = "Idempotency-Key"
MAX_LENGTH = 255


def once(request: Request, handle: Callable[[], Response]) -> Response:
    """The record commits together with the work, so a crash or a refusal leaves neither.

    A simultaneous repeat waits at the primary key until the first has committed.
    """
    # An answer may hold a new secret. Sealed with the caller's own, it is of no use to a reader of the table.
    context, asked = _context(request), fingerprint(request)
    with transaction.atomic():
        record, is_first = IdempotentRequest.objects.get_or_create(
            key_digest=crypto.digest(context), defaults={"fingerprint": asked}
        )
        if is_first:
            response = handle()
            answer: Any = [response.status_code, json.dumps(response.data, cls=JSONEncoder)]
            record.sealed_answer = crypto.seal(answer, context)
            record.save(update_fields=["sealed_answer"])
            # As a replay's is, so that `?wait` reads again: what follows the commit may change the object.
            response.data = json.loads(answer[1])
            return response
    if record.fingerprint != asked:
        raise Invalid.field(HEADER, "This key was already used for a different request.")
    status, body = crypto.unseal(record.sealed_answer, context)
    return Response(json.loads(body), status=status, headers={"Idempotent-Replayed": "true"})


def fingerprint(request: Request) -> str:
    """The same for a repeat, and for nothing else. Empty with no key."""
    if HEADER not in request.headers:
        return ""
    return crypto.digest(
        json.dumps([_context(request), request.path.rstrip("/"), request.data], sort_keys=True)
    )


def _context(request: Request) -> str:
    key = request.headers[HEADER].strip()
    if not 0 < len(key) <= MAX_LENGTH:
        raise Invalid.field(HEADER, f"Must be 1 to {MAX_LENGTH} characters long.")
    secret = request.successful_authenticator.secret_of(request)  # type: ignore[union-attr]
    return f"{secret}\n{key}"
