"""The tick, which queues each controller's due rows. It looks with one query, as usually none is due."""

import random
from datetime import timedelta
from functools import cache

from django.db import connection
from django.utils import timezone

from kimo.core.db.connections import log_errors
from kimo.core.observability import heartbeats
from kimo.core.scheduling import deadlines, queues
from kimo.core.scheduling.concurrency import MAX_WAITING
from kimo.core.scheduling.controllers import Controller, Deadline, enqueue_reconcile, registry
from kimo.core.scheduling.fairness import working_for


def tick(key: str = "", actor: str = "") -> None:
    """Apply the deadlines that have passed, and queue a reconcile for each row that is due."""
    is_watch_down = not heartbeats.is_beating(heartbeats.WATCH)
    with_deadlines, with_due_rows = find_due()
    for controller in registry.values():
        with log_errors(controller.name):
            if controller.name in with_deadlines:
                controller.apply_deadlines("tick")
            keys = due_keys(controller) if controller.name in with_due_rows else set()
            if is_watch_down and controller.polled is not None:
                keys.update(controller.polled.values_list("pk", flat=True))
            tenants = _find_tenants(controller, keys)
            for each in keys:
                with working_for(tenants.get(each, "")):
                    enqueue_reconcile(controller.name, each)
    heartbeats.beat(heartbeats.TICK)


def find_due(within: timedelta = timedelta(), *, with_rows: bool = True) -> tuple[set[str], set[str]]:
    """Return the names of the controllers with a deadline due `within` from now, and those with due rows."""
    columns, query = _earliest_times_query(with_rows)
    with connection.cursor() as cursor:
        cursor.execute(query)
        times, limit = cursor.fetchone(), timezone.now() + within
    due = [column for column, at in zip(columns, times, strict=True) if at and at <= limit]
    return {name for name, is_row in due if not is_row}, {name for name, is_row in due if is_row}


@cache
def _earliest_times_query(with_rows: bool) -> tuple[list[tuple[str, bool]], str]:
    """Return (columns, SQL) for the earliest time of each deadline. A column is (controller, is `rows`)."""
    columns, parts = [], []
    for name, controller in registry.items():
        own_rows = [Deadline(controller.rows)] if with_rows and controller.rows is not None else []
        for deadline in (*controller.deadlines, *own_rows):
            ordered = deadline.rows.alias(moment=deadline.at).filter(moment__isnull=False).order_by("moment")
            earliest = ordered.values(at=deadline.at - deadline.lead)[:1]
            columns.append((name, deadline in own_rows))
            with connection.cursor() as cursor:
                # Django has no public way to get a query's SQL. tests/kimo/test_private_apis.py pins this.
                parts.append(f"({cursor.mogrify(*earliest.query.sql_with_params())})")
    return columns, f"SELECT {', '.join(parts)}"


def due_keys(controller: Controller) -> set[str]:
    """Return the keys to queue. There are none while its process is down, so that Redis does not fill up."""
    rows = controller.rows
    if rows is None or queues.is_unserved(controller.process):
        return set()
    if controller.claims and not controller.backoff:
        return deadlines.claim_due(rows, deadlines.due_soon(), controller.key)
    keys = list(deadlines.due(rows).order_by().values_list(controller.key, flat=True).distinct())
    if controller.limit and len(keys) > MAX_WAITING:
        # More would get no slot. They are picked at random, so that ones which keep failing block no other.
        keys = random.sample(keys, MAX_WAITING)
    return set(map(str, keys))


def _find_tenants(controller: Controller, keys: set[str]) -> dict[str, str]:
    """Return the organization's id for each of the keys, if the controller's rows belong to organizations."""
    if not keys or controller.rows is None or not hasattr(model := controller.rows.model, "organization"):
        return {}
    rows = controller.rows if controller.key != "pk" else model._default_manager
    return dict(rows.filter(**{f"{controller.key}__in": keys}).values_list(controller.key, "organization"))
