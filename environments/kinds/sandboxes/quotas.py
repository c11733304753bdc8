"""How many sessions an organization and a project may have at once, and what their workspaces count as."""

from django.db.models import Q, Sum

from environments.kinds.sandboxes.models import LIVE, STARTING_STATES, Session
from kimo.core.db import counters
from kimo.core.errors import QuotaExceeded
from projects.models import Organization, Project
from projects.quotas import Consumer, consumers

consumers.append(Consumer(Session.objects.filter(workspace=Session.Workspace.STORED), Sum("workspace_bytes")))


def reserve_slots(session: Session) -> None:
    """Count a new session against both quotas until it ends, or raise QuotaExceeded. Needs a transaction."""
    for owner, counter in zip(_owners(session), session.quota_counters, strict=True):
        if not counters.increment(counter, owner.max_sessions):
            raise QuotaExceeded(f"{_describe_limit(owner)}, and that many are live. End one first.")


def explain_excess(session: Session) -> str:
    """Return why a starting session is over a quota, or "" if it is not. Started and older ones go first."""
    ahead = Session.objects.filter(LIVE, ~Q(state__in=STARTING_STATES) | Q(created_at__lt=session.created_at))
    for owner in _owners(session):
        owned = ahead.filter(**{str(owner._meta.model_name): owner})
        if owner.max_sessions is not None and owned.count() >= owner.max_sessions:
            return f"{_describe_limit(owner)} now, so it was withdrawn before it had started"
    return ""


def _owners(session: Session) -> list[Organization | Project]:
    return [session.organization, session.project]


def _describe_limit(owner: Organization | Project) -> str:
    return f"The {owner._meta.model_name}'s max_sessions is {owner.max_sessions}"
