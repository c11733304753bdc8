"""Runs a piece of work once for a key, and gives its stored result to each repeat."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from django.db import transaction

from kimo.core import crypto
from kimo.core.models import IdempotentRequest


class FirstResult(NamedTuple):
    value: Any
    fingerprint: str
    created_at: datetime
    is_repeat: bool


def run_once(key: str, work: Callable[[], Any], fingerprint: str = "") -> FirstResult:
    """Run `work` unless it has run for this key, and return the JSON value that it returned the first time.

    The record commits together with the work, so a crash or an exception leaves neither, and a concurrent
    repeat waits on the primary key. The value may hold a new secret, so it is sealed with the key. That must
    contain a secret of the caller's, which the database lacks.
    """
    with transaction.atomic():
        record, is_first = IdempotentRequest.objects.get_or_create(
            key_digest=crypto.digest(key), defaults={"fingerprint": fingerprint}
        )
        if is_first:
            value = work()
            record.sealed_answer = crypto.seal(value, key)
            record.save(update_fields=["sealed_answer"])
        else:
            value = crypto.unseal(record.sealed_answer, key)
    return FirstResult(value, record.fingerprint, record.created_at, is_repeat=not is_first)


def find_result(key: str) -> FirstResult | None:
    """Return what the work for this key returned, or None if it has not been completed."""
    if not (record := IdempotentRequest.objects.filter(key_digest=crypto.digest(key)).first()):
        return None
    value = crypto.unseal(record.sealed_answer, key)
    return FirstResult(value, record.fingerprint, record.created_at, is_repeat=True)
