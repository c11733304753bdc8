from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.utils.functional import cached_property

PAGES_AHEAD = 10


class LookaheadPaginator(Paginator):
    """Counts rows only a few pages past the current one, so that a long list costs what a short one does."""

    def __init__(self, rows: QuerySet, per_page: int, page_number: str) -> None:
        super().__init__(rows, per_page)
        self._rows = rows
        self.count_limit = (
            (int(page_number) if page_number.isdecimal() and len(page_number) < 9 else 1) + PAGES_AHEAD
        ) * per_page

    @cached_property
    def count(self) -> int:
        return self._rows.values("pk")[: self.count_limit + 1].count()
