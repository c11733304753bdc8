from django.dispatch import Signal

# Sent by a workload's class, with the workload as `target`, when it has been used and so is not idle.
target_used = Signal()
