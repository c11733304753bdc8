"""How the shared machinery reaches the apps above it, which it does not import."""

from collections.abc import Callable
from typing import Any

from django.dispatch import Signal

from kimo.core.db.connections import suppress_outages


class BestEffortSignal(Signal):
    """Its receivers only hurry what rows already call for, so one that an outage cuts short can wait."""

    def connect(
        self, receiver: Callable[..., Any], sender: Any = None, weak: bool = False, dispatch_uid: Any = None
    ) -> None:
        """Never weakly, since nothing else holds the wrapper. It is filed as the receiver would have been."""
        patient = suppress_outages(f"{receiver.__module__}.{receiver.__name__}")(receiver)
        super().connect(patient, sender, weak=False, dispatch_uid=dispatch_uid or id(receiver))


# In the transaction that took the arrow, with `instance`, `change`, and `since`: when the last was taken.
state_changed = Signal()
