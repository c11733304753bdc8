"""How the shared machinery reaches the apps above it, which it does not import."""

from django.dispatch import Signal

# With `instance` and `change`, inside the transaction that took the arrow.
changed = Signal()

# Each second, in a worker. A receiver finds what is due and queues it: it must not be slow.
ticked = Signal()
