"""An object's own cost, in the API."""

from decimal import Decimal
from functools import cached_property
from typing import Any

from billing import reports
from kimo.core.api.fields import MoneyField


class CostField(MoneyField):
    def __init__(self) -> None:
        super().__init__(read_only=True, help_text="What it has cost so far, before any rounding.")

    def get_attribute(self, instance: Any) -> Decimal:
        return self._costs[instance.pk]

    @cached_property
    def _costs(self) -> dict[str, Decimal]:
        """One query for a whole page."""
        shown: Any = self.root.instance
        return reports.costs([each.pk for each in (shown if self.root is not self.parent else [shown])])
