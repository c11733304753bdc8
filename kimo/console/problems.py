"""Conditions for the rows that need attention. None gets slower as history grows."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from django.db.models import Q
from django.utils import timezone

from kimo.core.db.state_machine import StateMachine
from kimo.core.models import FAILURE, Change
from projects.access import Scope

STUCK_AFTER = timedelta(seconds=30)
FAILURES_SHOW_FOR = timedelta(hours=24)
MAX_FAILURES = 200


def stuck(model: type[StateMachine]) -> Q:
    """Return the condition for rows that have been in a transitional state for over STUCK_AFTER."""
    return Q(state__in=model.transitional_states, changed_at__lt=timezone.now() - STUCK_AFTER)


def failed_recently(model: type[StateMachine]) -> Q:
    """Return the condition for the rows of the latest failures within FAILURES_SHOW_FOR."""
    since = timezone.now() - FAILURES_SHOW_FOR
    failures = Change.objects.filter(FAILURE, kind=str(model._meta.model_name), at__gte=since)
    # A list, because beside an OR a subquery would be tested against every row.
    return Q(pk__in=list(failures.order_by("-at").values_list("subject", flat=True)[:MAX_FAILURES]))


def count_all() -> Iterator[tuple[Any, int]]:
    """Yield the name of each model that can need attention, and how many of its rows do."""
    from kimo.console.model_admins import console_admins  # Only web has the console in memory.

    everything = Scope("", staff=True)
    for admin in console_admins():
        if admin.problem_filter:
            yield admin.opts.model_name, admin.rows(everything).filter(admin.problem_filter()).count()
