from billing import reports
from billing.metered import Metered
from kimo.console.filters import OrganizationFilter, ProjectFilter, StateFilter
from kimo.console.model_admins import StateMachineAdmin
from kimo.core import money
from projects.access import MinRole


class MeteredAdmin(StateMachineAdmin):
    """The base admin for billed objects in a project, which any member may see and create."""

    seen_by = created_by = MinRole.PROJECT_MEMBER
    list_filter = [StateFilter, OrganizationFilter, ProjectFilter]

    def cost(self, instance: Metered) -> str:
        return money.format_with_currency(reports.get_costs([instance.pk])[instance.pk])
