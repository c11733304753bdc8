"""How this app tells the layers above it, which it does not import."""

from django.dispatch import Signal

from kimo.core.signals import BestEffortSignal

# With `project` and `actor`, after the commit. A receiver may never run, so a sweep must finish its work.
project_halted = BestEffortSignal()
closing_time_moved = BestEffortSignal()

# With `organization_id` and `actor`, after the commit, when its `max_sessions` or a project's has been set.
quota_changed = BestEffortSignal()

# With `organization_id` and `actor`, inside the transaction that has set its `spend_cap` or a project's.
spend_cap_set = Signal()

# With `project`, `template` and `actor`, inside the transaction: a receiver's refusal undoes the project.
template_requested = Signal()
