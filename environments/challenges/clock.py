"""The arrows that time takes. They ask nothing of the runtime, so they are on time even if it is down."""

from django.db.models import Q, QuerySet
from django.utils import timezone

from environments.challenges.models import STARTED_STATES, WARNING, Instance, instances

State = Instance.State


def overdue() -> QuerySet[Instance]:
    now = timezone.now()
    unwarned = Q(state__in=[State.RUNNING, State.UNHEALTHY], expires_at__lte=now + WARNING)
    return instances().filter(unwarned | Q(state=State.EXPIRING, expires_at__lte=now)).order_by("expires_at")


def catch_up(instance: Instance, actor: str) -> None:
    """Each write is fenced by the expiry that it read, so an extension that lands first wins."""
    if instance.state not in STARTED_STATES:
        return
    end = instance.end_after(instance.ttl)
    assert end
    if end != instance.expires_at and not instance.amend(expires_at=end):  # The closing time has moved.
        return
    left = end - timezone.now()
    if left > WARNING:
        if instance.state == State.EXPIRING:
            instance.move(Instance.reprieve, reason="It was given more time", actor=actor)
        return
    if instance.state != State.EXPIRING:
        instance.move(Instance.warn, reason="A minute or less is left", actor=actor)
    if instance.state == State.EXPIRING and left.total_seconds() <= 0:
        reason = "Its project has closed" if end == instance.project.closes_at else "Its time ran out"
        instance.move(Instance.expire, reason=reason, actor=actor)
