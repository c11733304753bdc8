from typing import Any

from billing import reports
from billing.metered import Metered
from kimo.core import money
from projects.console.filters import OrganizationFilter, ProjectFilter, StateFilter
from projects.console.pages import StateMachineAdmin
from projects.console.rights import Who


class MeteredAdmin(StateMachineAdmin):
    """For what is in a project, and costs money. Any member works with it."""

    seen_by = created_by = Who.MEMBER
    list_filter: list[Any] = [StateFilter, OrganizationFilter, ProjectFilter]

    def cost(self, instance: Metered) -> str:
        return money.shown(reports.costs([instance.pk])[instance.pk])
