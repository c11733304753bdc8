"""Who sees what in the console. Whatever does not say otherwise is for staff alone."""

from enum import Enum
from typing import Any

from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import QuerySet
from django.http import Http404, HttpRequest
from unfold.admin import ModelAdmin

from projects.access import UserScope
from projects.models import Member

NOBODY = UserScope("", None)
FILTER_LOOKUPS = ("", "exact", "id__exact", "isnull", "gte", "lt")


class Who(Enum):
    """The least that a person must be, as the roles that are enough."""

    MEMBER = frozenset({Member.Role.MEMBER, Member.Role.OWNER})
    OWNER = frozenset({Member.Role.OWNER})
    STAFF = frozenset[str]()  # Python 3.11.2 would put a bare object in the place of an empty tuple.


def visitor(request: Any) -> UserScope:
    if not hasattr(request, "_visitor"):
        request._visitor = UserScope.of_user(request.user) if request.user.is_active else NOBODY
    return request._visitor


def scope_of(request: HttpRequest, who: Who, *permissions: str) -> UserScope:
    """Everything, for staff with one of Django's `permissions`. Otherwise, where the person is `who`."""
    person = visitor(request)
    if person.staff and any(map(request.user.has_perm, permissions)):
        return person
    return person.only_as(who.value)


class ScopedAdmin(ModelAdmin):
    """Every view of a model finds its rows through `rows`. The site mounts no other kind of admin."""

    icon = "inbox"
    sidebar = ("Workloads", 50)
    """Its group in the sidebar, and its position in that."""
    about = ""
    """What these are, for an empty list and for the form that makes one."""
    seen_by = Who.STAFF
    organization_column = "organization"

    def scope(self, request: HttpRequest, who: Who, *verbs: str) -> UserScope:
        permissions = (f"{self.opts.app_label}.{verb}_{self.opts.model_name}" for verb in verbs)
        return scope_of(request, who, *permissions)

    def reading_scope(self, request: HttpRequest) -> UserScope:
        return self.scope(request, self.seen_by, "view", "change")

    def rows(self, scope: UserScope) -> QuerySet[Any]:
        rows = self.model._default_manager.all()
        return rows.none() if scope.is_empty else scope.limit(rows, self.organization_column)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return self.rows(self.reading_scope(request)).order_by(*self.get_ordering(request))

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        """What belongs to someone else looks as if it did not exist."""
        if found := super().get_object(request, object_id, from_field):
            return found
        raise Http404

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest) -> bool:
        """Django would let a query string probe any column, sealed ones too."""
        name, _, test = lookup.partition("__")
        offered = (getattr(each, "parameter_name", each) for each in self.get_list_filter(request))
        return name in offered and test in FILTER_LOOKUPS

    def response_action(self, request: HttpRequest, queryset: QuerySet[Any]) -> Any:
        for chosen in request.POST.getlist(ACTION_CHECKBOX_NAME):
            self.opts.pk.to_python(chosen)  # Django would crash on an id of the wrong type.
        return super().response_action(request, queryset)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return not self.reading_scope(request).is_empty

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.scope(request, Who.STAFF, "add").staff

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.scope(request, Who.STAFF, "change").staff

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.scope(request, Who.STAFF, "delete").staff
