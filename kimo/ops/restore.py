"""Adapts a restored database to what has happened since its backup was made.

It runs while none of Kimo's processes does, and can run twice.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from django.db import transaction
from django.db.models import Model

from kimo.core import crypto
from kimo.ops import hooks

T = TypeVar("T")


@dataclass(frozen=True)
class Restore:
    """What each app's `after_restore` is given."""

    last_invoice: int = 0
    """The highest invoice number that the operator knows to have been issued."""
    actor: str = "restore"
    _results: dict[object, Any] = field(default_factory=dict)

    def once(self, read: Callable[[], T]) -> T:
        """Return the result of a slow call that several apps need, making it only the first time."""
        if read not in self._results:
            self._results[read] = read()
        return self._results[read]


@transaction.atomic
def apply(last_invoice: int = 0) -> list[str]:
    """Run the apps' restore hooks, and return their notes for the operator. An error changes nothing."""
    restore = Restore(last_invoice)
    steps = (*hooks.find("after_restore"), *hooks.find("finish_restore"))
    return [note for hook in steps for note in hook(restore) or ()]


def check_secret_key(model: type[Model], column: str) -> Iterator[str]:
    """Yield a note if KIMO_SECRET_KEY does not decrypt the newest value in that column."""
    newest = model._default_manager.exclude(**{column: ""}).order_by("-created_at")
    for pk, sealed in newest.values_list("pk", column)[:1]:
        try:
            crypto.unseal(sealed, pk)
        except crypto.SecretUnreadable:
            yield f"KIMO_SECRET_KEY does not open the secrets of {pk}. Set the one that goes with the backup."
