"""How many sessions an organization, and each of its projects, may have at once."""

from django.db.models import Q

from environments.kinds.sandboxes.models import LIVE, STARTING_STATES, Session
from kimo.core.db import counters
from kimo.core.errors import QuotaExceeded
from projects.models import Organization, Project


def take_slots(session: Session) -> None:
    """In the transaction that makes it. Its last arrow gives them back."""
    for owner, counter in zip(_owners(session), session.counters, strict=True):
        if not counters.increment(counter, owner.max_sessions):
            raise QuotaExceeded(f"{_limit_of(owner)}, and that many are live. End one first.")


def excess(session: Session) -> str:
    """Why one that has not started may not any more. Those that run, and older ones, come first."""
    ahead = Session.objects.filter(LIVE, ~Q(state__in=STARTING_STATES) | Q(created_at__lt=session.created_at))
    for owner in _owners(session):
        if (limit := owner.max_sessions) is not None and ahead.filter(
            **{_noun(owner): owner}
        ).count() >= limit:
            return f"{_limit_of(owner)} now, so it was withdrawn before it had started"
    return ""


def _owners(session: Session) -> list[Organization | Project]:
    return [session.organization, session.project]


def _noun(owner: Organization | Project) -> str:
    return str(owner._meta.model_name)


def _limit_of(owner: Organization | Project) -> str:
    return f"The {_noun(owner)}'s max_sessions is {owner.max_sessions}"
