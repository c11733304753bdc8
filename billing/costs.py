"""The API field that shows what a workload, snapshot or volume has cost."""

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
        """Return the cost of each object that is being serialized, by id, with one query for a whole page."""
        instances: Any = [self.root.instance] if self.root is self.parent else self.root.instance
        return reports.get_costs([instance.pk for instance in instances])
