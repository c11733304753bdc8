"""Signals through which the core reaches the apps above it, which it must not import."""

from collections.abc import Callable
from typing import Any

from django.dispatch import Signal

from kimo.core.db.connections import suppress_outages


class BestEffortSignal(Signal):
    """A signal whose receivers only hasten work that is due anyway, so an outage in one is only logged."""

    def connect(
        self, receiver: Callable[..., Any], sender: Any = None, weak: bool = False, dispatch_uid: Any = None
    ) -> None:
        """Connect a wrapper under the receiver's own id. Never weakly, since nothing else holds it."""
        wrapper = suppress_outages(f"{receiver.__module__}.{receiver.__name__}")(receiver)
        super().connect(wrapper, sender, weak=False, dispatch_uid=dispatch_uid or id(receiver))


# Sent in a transition's transaction, with `instance`, `change` and `since`, when the previous state began.
state_changed = Signal()
