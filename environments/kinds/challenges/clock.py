"""The arrows that time takes. They ask nothing of the runtime, so they are on time even if it is down."""

from django.db import transaction
from django.db.models import F, Q, QuerySet
from django.utils import timezone

from environments.kinds.challenges.models import STARTED_STATES, WARNING, Instance
from kimo.core.scheduling.controllers import Deadline

MOST_AT_ONCE = 200
CROWD = 10
State = Instance.State
DEADLINES = [
    Deadline(Instance.objects.filter(state=State.RUNNING), F("expires_at"), WARNING),
    Deadline(Instance.objects.filter(state=State.UNHEALTHY), F("expires_at"), WARNING),
    Deadline(Instance.objects.filter(state=State.EXPIRING), F("expires_at")),
]


def _overdue() -> QuerySet[Instance]:
    now = timezone.now()
    unwarned = Q(state__in=[State.RUNNING, State.UNHEALTHY], expires_at__lte=now + WARNING)
    return Instance.objects.filter(unwarned | Q(state=State.EXPIRING, expires_at__lte=now))


def apply_deadlines(actor: str) -> None:
    ended = catch_up_all(actor)
    if len(ended) <= CROWD:  # A crowd's pods wait seconds for the tick, so that its events go out first.
        for instance in ended:
            instance.enqueue_reconcile()


def catch_up_all(actor: str) -> list[Instance]:
    """Returns those that it ended. A whole event may be due at once, so they go in batches."""
    overdue, ended = _overdue(), []
    for template in overdue.values_list("template", flat=True).distinct():
        with transaction.atomic():
            rows = overdue.filter(template=template).select_for_update(
                of=["self"], skip_locked=True, no_key=True
            )
            batch = rows.select_related("project", "seat").prefetch_related("template")[:MOST_AT_ONCE]
            # In one order, because two such batches may give back to the same teams' counters.
            for instance in sorted(batch, key=lambda each: each.team_counter):
                catch_up(instance, actor)
                ended += [] if instance.live else [instance]
    return ended


def catch_up(instance: Instance, actor: str) -> None:
    """Each write is fenced by the expiry that it read, so an extension that lands first wins."""
    if instance.state not in STARTED_STATES:
        return
    end = instance.end_after(instance.ttl)
    assert end
    if end != instance.expires_at and not instance.update_if_current(
        expires_at=end
    ):  # The closing time has moved.
        return
    left = end - timezone.now()
    if left > WARNING:
        if instance.state == State.EXPIRING:
            instance.transition_to(Instance.reprieve, reason="It was given more time", actor=actor)
        return
    if instance.state != State.EXPIRING:
        instance.transition_to(Instance.warn, reason="A minute or less is left", actor=actor)
    if instance.state == State.EXPIRING and left.total_seconds() <= 0:
        reason = "Its project has closed" if instance.project.closed else "Its time ran out"
        instance.transition_to(Instance.expire, reason=reason, actor=actor)
