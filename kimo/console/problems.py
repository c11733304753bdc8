"""Conditions for what needs attention. None costs more as history grows."""

from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from kimo.core.db.state_machine import StateMachine
from kimo.core.models import FAILURE, Change

STUCK_AFTER = timedelta(seconds=30)
FAILURES_SHOW_FOR = timedelta(hours=24)
MOST_FAILURES = 200


def stuck(model: type[StateMachine]) -> Q:
    return Q(state__in=model.passing_states, changed_at__lt=timezone.now() - STUCK_AFTER)


def failed_lately(model: type[StateMachine]) -> Q:
    since = timezone.now() - FAILURES_SHOW_FOR
    failures = Change.objects.filter(FAILURE, kind=str(model._meta.model_name), at__gte=since)
    # A list, because beside an OR a subquery would be tested against every row.
    return Q(pk__in=list(failures.order_by("-at").values_list("subject", flat=True)[:MOST_FAILURES]))
