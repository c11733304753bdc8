"""Who sees what in the console. Anything that does not say otherwise is for staff alone."""

from typing import Any

from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import QuerySet
from django.http import Http404, HttpRequest
from unfold.admin import ModelAdmin

from projects.access import MinRole, Scope, get_workload_id
from projects.lifecycle import record_staff_entry

FILTER_LOOKUPS = ("", "exact", "id__exact", "isnull", "gte", "lt")


def get_user_scope(request: Any) -> Scope:
    """Return the logged-in user's scope, or an empty one. It is cached on the request."""
    if not hasattr(request, "user_scope"):
        request.user_scope = Scope.for_user(request.user, request.session.session_key)
    return request.user_scope


def scope_of(request: HttpRequest, role: MinRole, *permissions: str) -> Scope:
    """Return the user's scope, cut to where they have `role` unless staff with one of `permissions`."""
    scope = get_user_scope(request)
    if scope.staff and any(map(request.user.has_perm, permissions)):
        return scope
    return scope.with_role(role)


class ScopedAdmin(ModelAdmin):
    """A model admin whose views see only the user's rows. The site serves no other kind of admin."""

    icon = "inbox"
    sidebar = ("Workloads", 50)
    """Its group in the sidebar, and its position in that."""
    about = ""
    """Explains the model to the user, on an empty list and on the creation form."""
    seen_by = MinRole.STAFF
    organization_column = "organization"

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

    def response_action(self, request: HttpRequest, queryset: QuerySet[Any]) -> Any:
        """Run a bulk action, but first raise ValidationError if a selected id is of the wrong type."""
        for chosen in request.POST.getlist(ACTION_CHECKBOX_NAME):
            self.opts.pk.to_python(chosen)  # Django would answer 500.
        return super().response_action(request, queryset)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not self.reading_scope(request).is_empty

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.scope(request, MinRole.STAFF, "add").staff

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.scope(request, MinRole.STAFF, "change").staff

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.scope(request, MinRole.STAFF, "delete").staff
