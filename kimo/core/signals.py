"""How the shared machinery reaches the apps above it, which it does not import."""

from django.dispatch import Signal

# In the transaction that took the arrow, with `instance`, `change`, and `since`: when the last was taken.
changed = Signal()

# Each second, in a worker. A receiver finds what is due and queues it: it must not be slow.
ticked = Signal()
