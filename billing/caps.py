"""Spend caps. A cap that is reached is recorded on each project, and its workloads are then stopped."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from django.db.models import F, Sum
from django.template.loader import render_to_string
from django.utils import timezone

from billing import months
from billing.models import Spend
from kimo.core import console_urls, mail, money
from kimo.core.scheduling import notifications
from projects.lifecycle import announce_halt
from projects.models import SPEND_NOTICES, Organization, Project
from projects.webhooks.lifecycle import emit_event

WARNING_FRACTION = Decimal("0.8")
FOREVER = datetime(9000, 1, 1, tzinfo=UTC)  # A cap of 0 is also reached in every month to come.

Amounts = dict[tuple[str, datetime], Decimal]  # The key is a project's id and the start of a month.
Owner = Organization | Project


def add_spend(organization: Organization, amounts: Amounts) -> None:
    """Add each amount to the monthly spend of its project and of the organization, which must be locked."""
    for (project_id, month), amount in amounts.items():
        for owner in (organization.pk, project_id):
            if not Spend.objects.filter(owner=owner, month=month).update(amount=F("amount") + amount):
                Spend.objects.create(owner=owner, month=month, amount=amount)


def get_spend(owner_id: str) -> Decimal:
    """Return what the organization or project with this id has spent in the current month."""
    return sum_spend([owner_id], months.start_of(timezone.now()))


def sum_spend(owner_ids: Iterable[Any], month: datetime) -> Decimal:
    """Return what these organizations or projects have together spent in the month that begins then."""
    return Spend.objects.filter(owner__in=owner_ids, month=month).aggregate(total=Sum("amount", default=0))[
        "total"
    ]


def enforce_caps(
    organization: Organization, *, running_projects: Collection[str] = (), actor: str = "billing"
) -> None:
    """Halt the projects whose own or whose organization's cap is reached, and release the other projects.

    The organization must be locked. A halt is announced again for `running_projects`, which have missed it.
    """
    now, projects = timezone.now(), organization.projects.all()
    if organization.spend_cap is None:
        projects = projects.exclude(spend_cap=None, capped_until=None)
    owners: list[Owner] = [organization, *projects]
    reached = _check_caps([owner for owner in owners if owner.spend_cap is not None], months.start_of(now))
    for project in projects:
        cause = next((owner for owner in (organization, project) if owner in reached), None)
        capped_by, capped_until = "", None
        if cause:
            capped_by = _get_model_name(cause)
            capped_until = months.end_of(now) if cause.spend_cap else FOREVER
        has_changed = (capped_by, capped_until) != (project.capped_by, project.capped_until)
        if has_changed:
            project.capped_by, project.capped_until = capped_by, capped_until
            project.save(update_fields=["capped_by", "capped_until"])
            notifications.publish_change(project.pk)
        if cause and (has_changed or project.pk in running_projects):
            announce_halt(project, actor=actor)


def _check_caps(owners: Collection[Owner], month: datetime) -> set[Owner]:
    """Return the owners that have reached their spend cap in `month`, and send the notices that are due.

    Each owner must have a cap. It is notified once near the cap and once at it, for each month and cap.
    """
    rows = Spend.objects.filter(month=month, owner__in=[owner.pk for owner in owners])
    spends, reached = {spend.owner: spend for spend in rows}, set()
    for owner in owners:
        spend, cap = spends.get(owner.pk) or Spend(owner=owner.pk, month=month), owner.spend_cap
        assert cap is not None
        notices_due = sum(spend.amount >= threshold for threshold in (cap * WARNING_FRACTION, cap))
        notices_sent = spend.notices_sent if spend.notified_cap == cap else 0
        if notices_due > notices_sent:
            spend.notified_cap, spend.notices_sent = cap, notices_due
            spend.save()
            _send_notices(owner, SPEND_NOTICES[notices_sent:notices_due], cap, Decimal(spend.amount))
        if spend.amount >= cap:
            reached.add(owner)
    return reached


def _send_notices(owner: Owner, notices: tuple[str, ...], cap: Decimal, amount: Decimal) -> None:
    """Emit an event for each spend notice, and send the organization's owners one email about the cap."""
    organization, project = (owner.organization, owner.pk) if isinstance(owner, Project) else (owner, None)
    kind = _get_model_name(owner)
    data = {"organization": organization.pk, "project": project, "name": owner.name}
    data |= {"spend": money.format_amount(amount), "spend_cap": money.format_amount(cap)}
    for notice in notices:
        emit_event(f"{kind}.{notice}", owner.pk, data)
    subject = f"The {kind} {owner.name} {'has reached' if amount >= cap else 'is near'} its spend cap"
    context = {"subject": subject, "organization": organization.name, "url": console_urls.object_url(owner)}
    context |= {"spend": money.format_with_currency(amount), "cap": money.format_with_currency(cap)}
    mail.queue_mail(organization.get_owner_emails(), subject, render_to_string("email/spend.txt", context))


def _get_model_name(owner: Owner) -> str:
    return str(owner._meta.model_name)
