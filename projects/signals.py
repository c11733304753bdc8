"""The signals through which this app reaches the apps above it, which it does not import."""

from django.dispatch import Signal

from kimo.core.signals import BestEffortSignal

# Sent after the commit, with `project` and `actor`. A receiver may never run, so a sweep must back it up.
project_halted = BestEffortSignal()
closing_time_moved = BestEffortSignal()

# Sent after the commit that changes any of an organization's limits, with `organization_id` and `actor`.
quota_changed = BestEffortSignal()

# Sent in the transaction that sets any `spend_cap` in an organization, with `organization_id` and `actor`.
spend_cap_set = Signal()

# Sent in the transaction that creates a project, with `project`, `template` and `actor`. An error undoes it.
template_requested = Signal()

# Sent in the transaction of an action to record, with `event_type`, `subject`, `data` and `workload_id`.
audited = Signal()
# Sent in the transaction that changes or ends a person's access, with `user` and `actor`.
access_changed = Signal()

# Sent in the transaction that marks an organization as deleted, with `organization` and `actor`.
organization_deleted = Signal()

# Sent in a transaction, with `member`, when someone is about to be removed on request.
member_removed = Signal()
