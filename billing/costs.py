"""An object's own cost, in the API and in the console."""

from decimal import Decimal
from functools import cached_property
from typing import Any

from billing import reports
from billing.metered import Metered
from kimo.core import money
from kimo.core.api.fields import MoneyField
from kimo.core.console import StateMachineAdmin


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


class MeteredAdmin(StateMachineAdmin):
    def cost(self, instance: Metered) -> str:
        return money.shown(reports.costs([instance.pk])[instance.pk])
