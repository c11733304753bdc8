"""List filters whose choices reveal nothing about other organizations."""

from typing import Any

from django.contrib.admin import SimpleListFilter
from django.db.models import QuerySet
from django.http import HttpRequest

from kimo.console.labels import label_of
from projects.access import MinRole
from projects.models import Organization, Project

MAX_CHOICES = 50
ATTENTION = "attention"


class ExactFilter(SimpleListFilter):
    """Keeps the rows whose `column` equals the chosen value."""

    def has_output(self) -> bool:
        """Show the filter if it has several choices, or is in use: Django ignores a hidden one's value."""
        return len(self.lookup_choices) > 1 or bool(self.value())

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(**{self.column: self.value()}) if self.value() else queryset

    @property
    def column(self) -> str:
        return str(self.parameter_name)


def make_link_filter(name: str) -> type[SimpleListFilter]:
    """Return a filter on the column `name`, for links from other pages. It shows only while it is in use."""

    def lookups(self: ExactFilter, request: HttpRequest, model_admin: Any) -> Any:
        return [(self.value(), self.value())]

    return type(f"By{name}", (ExactFilter,), {"title": name, "parameter_name": name, "lookups": lookups})


class OrganizationFilter(ExactFilter):
    title = parameter_name = "organization"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        self.admin = model_admin
        visible = model_admin.reading_scope(request).restrict(Organization.objects.all())
        return [(each.pk, label_of(request, each)) for each in visible.order_by("name")[:MAX_CHOICES]]

    @property
    def column(self) -> str:
        return self.admin.organization_column


class ProjectFilter(ExactFilter):
    title = parameter_name = "project"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        """Return the projects that the user may see, with their organization's name if there are several."""
        scope = model_admin.reading_scope(request)
        scope = scope if scope.staff else scope.with_role(MinRole.PROJECT_MEMBER)
        visible = scope.restrict(Project.objects.select_related("organization").filter(deleted_at=None))
        if chosen := request.GET.get("organization"):
            visible = visible.filter(organization=chosen)
        projects = visible.order_by("organization__name", "name")[:MAX_CHOICES]
        if len({project.organization_id for project in projects}) > 1:
            return [(each.pk, f"{label_of(request, each.organization)} / {each}") for each in projects]
        return [(project.pk, project.name) for project in projects]


class StateFilter(SimpleListFilter):
    """Filters by state, or for rows that need attention. As in the API, `deleted` is hidden by default."""

    title = parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Any:
        self.admin = model_admin
        attention = [(ATTENTION, "Needs attention")] if model_admin.problem_filter else []
        return [
            *attention,
            *(
                (state, name.replace("_", " ").capitalize())
                for state, name in model_admin.model.State.choices
            ),
        ]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if self.value() == ATTENTION and self.admin.problem_filter:
            return queryset.filter(self.admin.problem_filter())
        return queryset.filter(state=self.value()) if self.value() else queryset.exclude(state="deleted")
