"""From stretches, and what meters have seen of them, to usage.

A charge is a set of instants. Adding to a set twice, late or in another order gives the same set.
"""

import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from decimal import Decimal, localcontext
from typing import NamedTuple

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from billing import caps, meters, months
from billing.drafts import Drafts
from billing.models import BillingInterval, Usage
from billing.prices import Tariff
from kimo.core import money
from kimo.core.scheduling.deadlines import due_soon
from projects.models import Organization, hold_organization

COPIED = ("organization_id", "project_id", "subject", "name", "meter", "size_bytes")
GROWING = ["started_at", "ended_at", "quantity"]
# Storage is added up often while it is new and someone may be looking, and seldom after that.
NEW_FOR, WHILE_NEW, LATER = timedelta(minutes=10), timedelta(seconds=5), timedelta(minutes=5)
MAX_SETTLED_AT_ONCE = 2000


class Sighting(NamedTuple):
    """A pod ran for all of this time."""

    subject: str
    generation: int
    since: datetime
    until: datetime


class Claim(NamedTuple):
    """A time to charge, as far as the stretch covers it and it has not been charged yet."""

    interval: BillingInterval
    since: datetime
    until: datetime
    node: str = ""


def confirm(node: str, sightings: Collection[Sighting]) -> None:
    """Charge what this node's meter has seen. What is not billed, such as a spare, is passed over."""
    if not sightings:
        return
    by_pod: dict[tuple[str, int | None], list[Sighting]] = defaultdict(list)
    for each in sightings:
        by_pod[each.subject, each.generation].append(each)
    touched = BillingInterval.objects.filter(
        Q(ended_at=None) | Q(ended_at__gt=min(each.since for each in sightings)),
        subject__in={each.subject for each in sightings},
    )
    # In any order, so that one whose books fail does not hold up the same others each time.
    organization_ids = list(set(touched.values_list("organization", flat=True)))
    for organization_id in random.sample(organization_ids, len(organization_ids)):
        with transaction.atomic():
            organization = hold_organization(organization_id)
            claims = [
                Claim(interval, each.since, each.until, node)
                for interval in touched.filter(organization=organization)
                for each in by_pod[interval.subject, interval.generation]
            ]
            _charge(organization, claims)


@transaction.atomic
def settle_usage(organization_id: str, actor: str) -> None:
    """Settle the organization's billing intervals that are due or claimed, and set when each is due again."""
    organization, now = hold_organization(organization_id), timezone.now()
    due = BillingInterval.objects.filter(organization=organization, due_at__lte=due_soon())
    # One that a transition has locked stays due, and a transition never waits for more than this batch.
    intervals = list(due.select_for_update(skip_locked=True, no_key=True)[:MAX_SETTLED_AT_ONCE])
    settle(organization, intervals)
    settled = BillingInterval.objects.filter(pk__in=[each.pk for each in intervals])
    settled.filter(ended_at__isnull=False).update(due_at=None)
    settled.filter(ended_at=None, started_at__gt=now - NEW_FOR).update(due_at=now + WHILE_NEW)
    settled.filter(ended_at=None, started_at__lte=now - NEW_FOR).update(due_at=now + LATER)


def settle(organization: Organization, intervals: Collection[BillingInterval]) -> None:
    """With it held. Storage is charged up to now, and a pod's charge is cut back to its stretch's end."""
    now = timezone.now()
    starts = (each.started_at if each.generation is None else each.end_as_of(now) for each in intervals)
    _charge(
        organization, [Claim(each, since, now) for each, since in zip(intervals, starts, strict=True)], now
    )


def _charge(organization: Organization, claims: Sequence[Claim], now: datetime | None = None) -> None:
    if not claims:
        return
    now, intervals = now or timezone.now(), {claim.interval for claim in claims}
    drafts, tariff = Drafts(organization), Tariff({each.meter for each in intervals})
    subjects, earliest = {each.subject for each in intervals}, min(claim.since for claim in claims)
    before = list(Usage.objects.filter(subject__in=subjects, interval__in=intervals, ended_at__gte=earliest))
    rows: dict[int, list[Usage]] = defaultdict(list)
    for row in before:
        rows[row.interval_id].append(row)
    spans, spent = {row.pk: (row.started_at, row.ended_at) for row in before}, _by_project_and_month(before)

    for interval, since, until, node in claims:
        start, end = max(since, interval.started_at), min(until, interval.end_as_of(now))
        copied = {name: getattr(interval, name) for name in COPIED} | {"interval": interval, "node": node}
        rows[interval.pk] += [
            Usage(**copied, invoice=drafts.taking(a), started_at=a, ended_at=b, unit_price=price)
            for gap in _gaps(start, end, rows[interval.pk])
            for a, b, price in tariff.split(interval.meter, *gap, also_at=drafts.start)
        ]
    after = [row for interval in intervals for row in _tidied(rows[interval.pk], interval, drafts)]

    changed = [row for row in after if spans.get(row.pk) != (row.started_at, row.ended_at)]
    for row in changed:
        row.quantity = meters.quantity(row.meter, row.size_bytes, row.started_at, row.ended_at)
    Usage.objects.filter(pk__in=spans.keys() - {row.pk for row in after}).delete()
    Usage.objects.bulk_create(changed, update_conflicts=True, unique_fields=["id"], update_fields=GROWING)
    if more := _difference(_by_project_and_month(after), spent):
        caps.add(organization, more)
        at_work = {each.project_id for each in intervals if each.generation and not each.ended_at}
        caps.review(organization, at_work=at_work)


def _gaps(start: datetime, end: datetime, rows: Iterable[Usage]) -> Iterator[tuple[datetime, datetime]]:
    for row in sorted(rows, key=lambda row: row.started_at):
        if start < min(row.started_at, end):
            yield start, min(row.started_at, end)
        start = max(start, row.ended_at)
    if start < end:
        yield start, end


def _tidied(rows: Iterable[Usage], interval: BillingInterval, drafts: Drafts) -> list[Usage]:
    """With neighbours joined, so that rows do not multiply as time passes."""
    kept: list[Usage] = []
    for row in sorted(rows, key=lambda row: row.started_at):
        is_open = row.invoice_id in drafts
        if is_open and interval.ended_at:  # A meter may have been heard while the arrow was being committed.
            row.ended_at = min(row.ended_at, interval.ended_at)
        if row.ended_at <= row.started_at:
            continue
        if (
            is_open
            and kept
            and kept[-1].ended_at == row.started_at != drafts.start
            and _terms(kept[-1]) == _terms(row)
        ):
            kept[-1].ended_at = row.ended_at
        else:
            kept.append(row)
    return kept


def _terms(row: Usage) -> tuple[object, ...]:
    return row.invoice_id, row.unit_price, row.node, months.start_of(row.started_at)


def _by_project_and_month(rows: Iterable[Usage]) -> caps.Amounts:
    sums: caps.Amounts = defaultdict(Decimal)
    with localcontext(money.EXACT):
        for row in rows:
            sums[row.project_id, months.start_of(row.started_at)] += row.amount
    return sums


def _difference(new: caps.Amounts, old: caps.Amounts) -> caps.Amounts:
    return {key: money.EXACT.subtract(new[key], old[key]) for key in {*new, *old} if new[key] != old[key]}
