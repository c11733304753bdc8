"""Who sees what in the console. Anything that does not say otherwise is for staff alone."""

from typing import Any

from django.contrib.admin import ShowFacets
from django.contrib.admin.views.main import PAGE_VAR
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from unfold.admin import ModelAdmin

from kimo.console.listing import Listing
from kimo.console.paging import LookaheadPaginator
from kimo.console.scopes import scope_of
from projects.access import MinRole, Scope, get_workload_id
from projects.lifecycle import record_staff_entry

FILTER_LOOKUPS = ("", "exact", "id__exact", "isnull", "gte", "lt")


class ScopedAdmin(ModelAdmin):
    """A model admin whose views see only the user's rows. The site serves no other kind of admin."""

    icon = "inbox"
    sidebar = ("Workloads", 50)
    """Its group in the sidebar, and its position in that."""
    about = ""
    """Explains the model to the user, on an empty list and on the creation form."""
    made_from = ""
    """The label of the model on whose pages these rows are made. An empty list leads there."""
    seen_by = MinRole.STAFF
    organization_column = "organization"

    actions: Any = None
    change_list_template: Any = "console/list.html"
    list_per_page = 50
    show_full_result_count = False
    show_facets = ShowFacets.NEVER

    def scope(self, request: HttpRequest, role: MinRole, *verbs: str) -> Scope:
        """Return the user's scope for this model. Staff need permission for one of `verbs`, such as "add"."""
        permissions = (f"{self.opts.app_label}.{verb}_{self.opts.model_name}" for verb in verbs)
        return scope_of(request, role, *permissions)

    def reading_scope(self, request: HttpRequest) -> Scope:
        return self.scope(request, self.seen_by, "view", "change")

    def rows(self, scope: Scope) -> QuerySet[Any]:
        """Return the model's rows that the scope may access."""
        return scope.restrict(self.model._default_manager.all(), self.organization_column)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return self.rows(self.reading_scope(request)).order_by(*self.get_ordering(request))

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        """Return the object, or raise Http404, also if the user may not see it. Staff entry is recorded."""
        if found := super().get_object(request, object_id, from_field):
            record_staff_entry(self.reading_scope(request), get_workload_id(found))
            return found
        raise Http404

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest) -> bool:
        """Allow only the list's own filters. Django would let a URL probe any column, sealed ones too."""
        name, _, test = lookup.partition("__")
        offered = (getattr(each, "parameter_name", each) for each in self.get_list_filter(request))
        return name in offered and test in FILTER_LOOKUPS

    def get_paginator(self, request: HttpRequest, queryset: Any, per_page: int, *_: Any, **__: Any) -> Any:
        return LookaheadPaginator(queryset, per_page, request.GET.get(PAGE_VAR, ""))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        response = super().changelist_view(request, extra_context)
        if changelist := (getattr(response, "context_data", None) or {}).get("cl"):
            response.context_data["listing"] = Listing(request, changelist)
        return response

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not self.reading_scope(request).is_empty

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.scope(request, MinRole.STAFF, "add").staff

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.scope(request, MinRole.STAFF, "change").staff

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.scope(request, MinRole.STAFF, "delete").staff
