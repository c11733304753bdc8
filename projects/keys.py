"""Finds the API keys that may be used, and records their use."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

from django.db import DatabaseError, transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from kimo.core import crypto
from projects.models import ApiKey

LAST_USE_PRECISION = timedelta(minutes=1)


def get_usable_keys() -> QuerySet[ApiKey]:
    """Return the API keys that are not revoked, have not expired and do not belong to a deactivated user."""
    keys = ApiKey.objects.filter(Q(member=None) | Q(member__user__is_active=True), revoked_at=None)
    return keys.exclude(expires_at__lte=timezone.now()).select_related("member__user")


def find_key(secret: str) -> ApiKey | None:
    """Return the usable API key that has this secret, or None."""
    return get_usable_keys().filter(digest=crypto.digest(secret)).first()


def record_use(keys: Iterable[ApiKey]) -> None:
    """Set the keys' `last_used_at` to now, unless that is recent. A busy key costs one write a minute."""
    now = timezone.now()
    if stale := [
        key.pk for key in keys if not key.last_used_at or now - key.last_used_at > LAST_USE_PRECISION
    ]:
        unlocked = ApiKey.objects.filter(pk__in=stale).select_for_update(skip_locked=True, no_key=True)
        with suppress(DatabaseError), transaction.atomic():  # A full database still serves reads.
            ApiKey.objects.filter(pk__in=unlocked.values("pk")).update(last_used_at=now)
