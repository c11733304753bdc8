"""How the shared machinery reaches the apps above it, which it does not import."""

from collections.abc import Callable
from typing import Any

from django.dispatch import Signal

from kimo.core.tasks import postponed_by_outages


class Nudge(Signal):
    """Its receivers only hurry what rows already call for, so one that an outage cuts short can wait."""

    def connect(self, receiver: Callable[..., Any], sender: Any = None, *_: Any, **__: Any) -> None:
        patient = postponed_by_outages(f"{receiver.__module__}.{receiver.__name__}")(receiver)
        super().connect(patient, sender, weak=False)


# In the transaction that took the arrow, with `instance`, `change`, and `since`: when the last was taken.
changed = Signal()

# Each second, in a worker. A receiver finds what is due and queues it: it must not be slow.
ticked = Nudge()
