"""Whether anything is due, in one query whose SQL is made once. Most seconds, nothing is."""

from datetime import timedelta

from django.db import connection
from django.db.models import Expression, F, QuerySet
from django.utils import timezone

DUE = F("due_at")


class Agenda:
    def __init__(self, whole: "Agenda | None" = None) -> None:
        self._whole = whole
        self._entries: list[QuerySet] = []
        self._query = ""

    def add(self, rows: QuerySet, moment: Expression | F = DUE, *, notice: timedelta = timedelta()) -> None:
        """Each row needs work at its moment, less the notice. An index should hold them in that order."""
        timed = rows.alias(moment=moment).filter(moment__isnull=False).order_by("moment")
        self._entries.append(timed.values(at=moment - notice)[:1])
        self._query = ""
        if self._whole:
            self._whole.add(rows, moment, notice=notice)

    def has_work(self, within: timedelta = timedelta()) -> bool:
        with connection.cursor() as cursor:
            if not self._query:
                parts = (cursor.mogrify(*each.query.sql_with_params()) for each in self._entries)
                self._query = f"SELECT least({', '.join(f'({part})' for part in parts)})"
            cursor.execute(self._query)
            (soonest,) = cursor.fetchone()
        return soonest is not None and soonest <= timezone.now() + within


ticks = Agenda()
"""All that the tick attends to. What is missing here is only seen to when something else is due."""
clocks = Agenda(ticks)
"""The arrows that must not be late, which the watcher looks out for as well."""
