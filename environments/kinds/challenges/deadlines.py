"""The transitions that time causes. They never call the runtime, so they are punctual even if it is down."""

from django.db import transaction
from django.db.models import F, Q
from django.utils import timezone

from environments.kinds.challenges.models import EXPIRY_WARNING, STARTED_STATES, Instance
from kimo.core.scheduling.controllers import Deadline

BATCH_SIZE = 200
MAX_QUEUED_AT_ONCE = 10
State = Instance.State
DEADLINES = [
    Deadline(Instance.objects.filter(state=State.RUNNING), F("expires_at"), EXPIRY_WARNING),
    Deadline(Instance.objects.filter(state=State.UNHEALTHY), F("expires_at"), EXPIRY_WARNING),
    Deadline(Instance.objects.filter(state=State.EXPIRING), F("expires_at")),
]


def apply_deadlines(actor: str) -> None:
    """Mark overdue instances as expiring or expired, and queue the removal of the expired ones' pods."""
    ended = _catch_up_overdue(actor)
    if len(ended) <= MAX_QUEUED_AT_ONCE:  # A larger number wait for the tick, so their events go out first.
        for instance in ended:
            instance.enqueue_reconcile()


def _catch_up_overdue(actor: str) -> list[Instance]:
    """Apply the due transitions to a batch of overdue instances per template, and return those ended."""
    now, ended = timezone.now(), []
    unwarned = Q(state__in=[State.RUNNING, State.UNHEALTHY], expires_at__lte=now + EXPIRY_WARNING)
    overdue = Instance.objects.filter(unwarned | Q(state=State.EXPIRING, expires_at__lte=now))
    lockable = overdue.select_for_update(of=["self"], skip_locked=True, no_key=True)
    for template in overdue.values_list("template", flat=True).distinct():
        with transaction.atomic():
            rows = lockable.filter(template=template).select_related("project", "seat")
            batch = rows.prefetch_related("template")[:BATCH_SIZE]
            # Two batches may decrement the same teams' counters, so both must lock them in one order.
            for instance in sorted(batch, key=lambda each: each.team_counter):
                catch_up(instance, actor)
                if not instance.live:
                    ended.append(instance)
    return ended


def catch_up(instance: Instance, actor: str) -> None:
    """Recompute a started instance's expiry, and move it to EXPIRING, EXPIRED or back to RUNNING to match.

    Each write is conditional on the expiry that was read, so an extension that commits first wins.
    """
    if instance.state not in STARTED_STATES:
        return
    end = instance.expiry_for(instance.ttl)
    assert end
    if end != instance.expires_at and not instance.update_if_current(expires_at=end):
        return
    left = end - timezone.now()
    if left > EXPIRY_WARNING:
        if instance.state == State.EXPIRING:
            instance.transition_to(Instance.postpone_expiry, reason="It was given more time", actor=actor)
        return
    if instance.state != State.EXPIRING:
        instance.transition_to(Instance.mark_expiring, reason="A minute or less is left", actor=actor)
    if instance.state == State.EXPIRING and left.total_seconds() <= 0:
        reason = "Its project has closed" if instance.project.closed else "Its time ran out"
        instance.transition_to(Instance.expire, reason=reason, actor=actor)
