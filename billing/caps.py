"""Spend caps. Reaching one is committed as a fact on each project, which the kinds then heed.

Call `add` and `review` with the organization held.
"""

from collections.abc import Collection
from datetime import UTC, datetime
from decimal import Decimal

from django.db.models import F
from django.template.loader import render_to_string
from django.utils import timezone

from billing import months
from billing.models import Spend
from kimo.core import mail, money
from kimo.core.scheduling import notifications
from projects.lifecycle import announce_halt
from projects.models import Organization, Project
from projects.webhooks.lifecycle import emit

WARN_AT = Decimal("0.8")
# A cap of nothing has been reached in every month to come.
FOR_GOOD = datetime(9000, 1, 1, tzinfo=UTC)

Amounts = dict[tuple[str, datetime], Decimal]
Owner = Organization | Project


def add(organization: Organization, by_project_and_month: Amounts) -> None:
    for (project_id, month), amount in by_project_and_month.items():
        for owner in (organization.pk, project_id):
            if not Spend.objects.filter(owner=owner, month=month).update(amount=F("amount") + amount):
                Spend.objects.create(owner=owner, month=month, amount=amount)


def spent(owner_id: str) -> Decimal:
    """In this month."""
    spend = Spend.objects.filter(owner=owner_id, month=months.start_of(timezone.now())).first()
    return spend.amount if spend else Decimal(0)


def review(organization: Organization, *, at_work: Collection[str] = (), actor: str = "billing") -> None:
    """Halt the projects that have reached a cap, and free the others. Those `at_work` are told again."""
    now, projects = timezone.now(), organization.projects.all()
    if organization.spend_cap is None:
        projects = projects.exclude(spend_cap=None, capped_until=None)
    owners: list[Owner] = [organization, *projects]
    reached = _reached([owner for owner in owners if owner.spend_cap is not None], months.start_of(now))
    for project in projects:
        by = next((owner for owner in (organization, project) if owner in reached), None)
        halt = (_noun(by), months.end_of(now) if by.spend_cap else FOR_GOOD) if by else ("", None)
        if is_news := halt != (project.capped_by, project.capped_until):
            project.capped_by, project.capped_until = halt
            project.save(update_fields=["capped_by", "capped_until"])
            notifications.publish_change(project.pk)
        if by and (is_news or project.pk in at_work):
            announce_halt(project, actor=actor)


def _reached(owners: Collection[Owner], month: datetime) -> set[Owner]:
    """Each is told once a month that it is near its cap, and once that it is there; anew for a new cap."""
    known = {each.owner: each for each in Spend.objects.filter(month=month, owner__in=[o.pk for o in owners])}
    reached = set()
    for owner in owners:
        spend, cap = known.get(owner.pk) or Spend(owner=owner.pk, month=month), owner.spend_cap
        assert cap is not None
        level = (spend.amount >= cap * WARN_AT) + (spend.amount >= cap)
        sent = spend.notices_sent if spend.told_of == cap else 0
        if level > sent:
            spend.told_of, spend.notices_sent = cap, level
            spend.save()
            _tell(owner, owner.extra_events[sent:level], cap, Decimal(spend.amount))
        if spend.amount >= cap:
            reached.add(owner)
    return reached


def _tell(owner: Owner, notices: tuple[str, ...], cap: Decimal, amount: Decimal) -> None:
    organization, project = (owner.organization, owner.pk) if isinstance(owner, Project) else (owner, None)
    data = {"organization": organization.pk, "project": project, "name": owner.name}
    data |= {"spend": money.written(amount), "spend_cap": money.written(cap)}
    for notice in notices:
        emit(f"{_noun(owner)}.{notice}", owner.pk, data)
    news = "has reached" if amount >= cap else "is near"
    subject = f"The {_noun(owner)} {owner.name} {news} its spend cap"
    context = {"subject": subject, "noun": _noun(owner), "id": owner.pk, "organization": organization.name}
    context |= {"spend": money.shown(amount), "cap": money.shown(cap)}
    mail.queue_mail(organization.owners_emails(), subject, render_to_string("email/spend.txt", context))


def _noun(owner: Owner) -> str:
    return str(owner._meta.model_name)
