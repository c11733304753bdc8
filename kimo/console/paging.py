from django.core.paginator import Paginator
from django.db.models import QuerySet
from django.utils.functional import cached_property

PAGES_AHEAD = 10


class NearSighted(Paginator):
    """Counts only a few pages past the one that is shown, so that a long list costs what a short one does."""

    template_name = "console/paging.html"

    def __init__(self, rows: QuerySet, per_page: int, shown: str) -> None:
        super().__init__(rows, per_page)
        self._rows = rows
        self.horizon = ((int(shown) if shown.isdecimal() and len(shown) < 9 else 1) + PAGES_AHEAD) * per_page

    @cached_property
    def count(self) -> int:
        return self._rows.values("pk")[: self.horizon + 1].count()
