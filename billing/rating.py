"""Rating: turns billing intervals, and the running times that nodes report, into priced usage rows.

What is charged is a set of instants, so a report that comes twice, late or out of order does no harm.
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
from billing.drafts import DraftInvoices
from billing.models import BillingInterval, Price, Usage
from kimo.core import money
from kimo.core.scheduling.deadlines import due_soon
from projects.models import Organization, lock_organization

COPIED_COLUMNS = ("organization_id", "project_id", "subject", "name", "meter", "size_bytes")
# Storage is settled often while it is new and a user may be watching its cost, and seldom after that.
NEW_FOR = timedelta(minutes=10)
SETTLE_NEW_EVERY, SETTLE_OLD_EVERY = timedelta(seconds=5), timedelta(minutes=5)
MAX_SETTLED_AT_ONCE = 2000


class ReportedUsage(NamedTuple):
    """A node's report that one generation of a subject's pod ran from `since` to `until`."""

    subject: str
    generation: int
    since: datetime
    until: datetime


class BillableSpan(NamedTuple):
    """A time to charge, as far as it lies within `interval` and has not been charged yet."""

    interval: BillingInterval
    since: datetime
    until: datetime
    node: str = ""


def charge_reported_usage(node: str, reports: Collection[ReportedUsage]) -> None:
    """Charge the running times that a node's meter has reported, in one transaction per organization.

    A pod that has no billing interval, such as a spare, is ignored.
    """
    if not reports:
        return
    by_pod: dict[tuple[str, int | None], list[ReportedUsage]] = defaultdict(list)
    for report in reports:
        by_pod[report.subject, report.generation].append(report)
    intervals = BillingInterval.objects.filter(
        Q(ended_at=None) | Q(ended_at__gt=min(report.since for report in reports)),
        subject__in={report.subject for report in reports},
    )
    # The order is random, so that an organization that keeps failing does not always block the same others.
    organization_ids = list(set(intervals.values_list("organization", flat=True)))
    for organization_id in random.sample(organization_ids, len(organization_ids)):
        with transaction.atomic():
            organization = lock_organization(organization_id)
            spans = [
                BillableSpan(interval, report.since, report.until, node)
                for interval in intervals.filter(organization=organization)
                for report in by_pod[interval.subject, interval.generation]
            ]
            _record_usage(organization, spans, timezone.now())


@transaction.atomic
def settle_usage(organization_id: str, actor: str) -> None:
    """Settle the organization's billing intervals that are due or claimed, and set when each is due again."""
    organization, now = lock_organization(organization_id), timezone.now()
    due = BillingInterval.objects.filter(organization=organization, due_at__lte=due_soon())
    # An interval that a transition has locked stays due. A transition waits for one batch at most.
    intervals = list(due.select_for_update(skip_locked=True, no_key=True)[:MAX_SETTLED_AT_ONCE])
    settle_intervals(organization, intervals)
    settled = BillingInterval.objects.filter(pk__in=[each.pk for each in intervals])
    settled.filter(ended_at__isnull=False).update(due_at=None)
    settled.filter(ended_at=None, started_at__gt=now - NEW_FOR).update(due_at=now + SETTLE_NEW_EVERY)
    settled.filter(ended_at=None, started_at__lte=now - NEW_FOR).update(due_at=now + SETTLE_OLD_EVERY)


def settle_intervals(organization: Organization, intervals: Collection[BillingInterval]) -> None:
    """Charge storage up to now, and trim a pod's usage to its interval's end. Lock the organization first."""
    now, spans = timezone.now(), []
    for interval in intervals:
        # Only a node's report adds to a pod's usage, so its span begins where nothing is billable.
        since = interval.started_at if interval.generation is None else interval.get_billable_end(now)
        spans.append(BillableSpan(interval, since, now))
    _record_usage(organization, spans, now)


def _record_usage(organization: Organization, spans: Sequence[BillableSpan], now: datetime) -> None:
    """Write usage rows for the parts of the spans that are not charged yet, and update spend and caps.

    The organization must be locked. Open usage past the end of a span's interval is removed.
    """
    if not spans:
        return
    intervals, drafts = {span.interval for span in spans}, DraftInvoices(organization)
    prices: dict[str, list[Price]] = defaultdict(list)
    for price in Price.objects.filter(meter__in={each.meter for each in intervals}).order_by("starts_at"):
        prices[price.meter].append(price)
    subjects, earliest = {each.subject for each in intervals}, min(span.since for span in spans)
    before = list(Usage.objects.filter(subject__in=subjects, interval__in=intervals, ended_at__gte=earliest))
    rows: dict[int, list[Usage]] = defaultdict(list)
    for row in before:
        rows[row.interval_id].append(row)
    old_times, old_spend = {row.pk: (row.started_at, row.ended_at) for row in before}, _sum_spend(before)

    for interval, since, until, node in spans:
        start, end = max(since, interval.started_at), min(until, interval.get_billable_end(now))
        copied = {name: getattr(interval, name) for name in COPIED_COLUMNS}
        copied |= {"interval": interval, "node": node}
        rows[interval.pk] += [
            Usage(**copied, invoice=drafts.get_or_create(a), started_at=a, ended_at=b, unit_price=unit_price)
            for gap in _find_gaps(start, end, rows[interval.pk])
            for a, b, unit_price in _split_by_price(*gap, prices[interval.meter], also_at=drafts.start)
        ]
    after = [row for interval in intervals for row in _trim_and_merge(rows[interval.pk], interval, drafts)]

    changed = [row for row in after if old_times.get(row.pk) != (row.started_at, row.ended_at)]
    for row in changed:
        row.quantity = meters.compute_quantity(row.meter, row.size_bytes, row.started_at, row.ended_at)
    Usage.objects.filter(pk__in=old_times.keys() - {row.pk for row in after}).delete()
    columns = ["started_at", "ended_at", "quantity"]
    Usage.objects.bulk_create(changed, update_conflicts=True, unique_fields=["id"], update_fields=columns)
    if added := _subtract_spend(_sum_spend(after), old_spend):
        caps.add_spend(organization, added)
        running = {each.project_id for each in intervals if each.generation and not each.ended_at}
        caps.enforce_caps(organization, running_projects=running)


def _find_gaps(start: datetime, end: datetime, rows: Iterable[Usage]) -> Iterator[tuple[datetime, datetime]]:
    """Yield the start and end of each part of the time from `start` to `end` that no row covers."""
    for row in sorted(rows, key=lambda row: row.started_at):
        if start < min(row.started_at, end):
            yield start, min(row.started_at, end)
        start = max(start, row.ended_at)
    if start < end:
        yield start, end


def _split_by_price(
    start: datetime, end: datetime, prices: Sequence[Price], also_at: datetime | None
) -> Iterator[tuple[datetime, datetime, Decimal]]:
    """Split a time at each new month, each new price and `also_at`. Yield each part's start, end and price.

    `prices` are those of one meter, oldest first. Time before the first of them is free.
    """
    while start < end:
        started = [price.unit_price for price in prices if price.starts_at <= start]
        cuts = [end, months.end_of(start), also_at, *(price.starts_at for price in prices)]
        stop = min(cut for cut in cuts if cut and cut > start)
        yield start, stop, started[-1] if started else Decimal(0)
        start = stop


def _trim_and_merge(rows: Iterable[Usage], interval: BillingInterval, drafts: DraftInvoices) -> list[Usage]:
    """Return the rows to keep, after trimming those on a draft to the interval's end and merging neighbours.

    Rows are changed in memory only. Late usage, from before the first draft's period, is kept apart.
    """
    kept: list[Usage] = []
    for row in sorted(rows, key=lambda row: row.started_at):
        is_open = row.invoice_id in drafts
        if is_open and interval.ended_at:  # A report may have arrived while the end was being committed.
            row.ended_at = min(row.ended_at, interval.ended_at)
        if row.ended_at <= row.started_at:
            continue
        is_adjacent = bool(kept) and kept[-1].ended_at == row.started_at != drafts.start
        if is_open and is_adjacent and _get_merge_key(kept[-1]) == _get_merge_key(row):
            kept[-1].ended_at = row.ended_at
        else:
            kept.append(row)
    return kept


def _get_merge_key(row: Usage) -> tuple[object, ...]:
    """Return the values that two adjacent usage rows must share to be merged."""
    return row.invoice_id, row.unit_price, row.node, months.start_of(row.started_at)


def _sum_spend(rows: Iterable[Usage]) -> caps.Amounts:
    """Return the exact sum of the rows' amounts for each project and month, as a defaultdict."""
    sums: caps.Amounts = defaultdict(Decimal)
    with localcontext(money.EXACT):
        for row in rows:
            sums[row.project_id, months.start_of(row.started_at)] += row.amount
    return sums


def _subtract_spend(new: caps.Amounts, old: caps.Amounts) -> caps.Amounts:
    """Return `new` less `old` for each project and month where they differ. Both must be defaultdicts."""
    return {key: money.EXACT.subtract(new[key], old[key]) for key in {*new, *old} if new[key] != old[key]}
