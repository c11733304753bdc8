from collections.abc import Callable, Collection
from typing import Any

from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from kimo.core.api import admission
from kimo.core.api.fields import Filters, Input
from kimo.core.api.views import ViewSet
from kimo.core.errors import NotFound
from projects import lifecycle
from projects.access import Scope, get_workload_id
from projects.models import ApiKey, Organization
from projects.permits import KeyPermit


class ScopedViewSet(ViewSet):
    """Only the objects that the request's API key may access are visible."""

    organization_column = "organization"
    open_to: Collection[ApiKey.Only] = ()
    """A key with `only` set may use the view if its value is listed here."""
    user_actions: Collection[str] = ()
    """The actions that a key with the role `user` may call."""
    permit: KeyPermit | None = None

    @property
    def key(self) -> ApiKey:
        assert isinstance(self.request.auth, ApiKey)
        return self.request.auth

    @property
    def scope(self) -> Scope:
        return Scope.for_key(self.key)

    def perform_authentication(self, request: Request) -> None:
        """Authenticate the request, and have it and its later work count as its organization's."""
        if isinstance(key := request.auth, ApiKey):
            admission.identify(key.organization_id)
            self.permit = KeyPermit(key.pk)
        super().perform_authentication(request)

    def get_organization(self, fields: dict[str, Any]) -> Organization:
        """Return the organization named in a body or query, or else the key's. Raises NotFound if hidden."""
        visible = self.scope.restrict(Organization.objects.all())
        if found := visible.filter(pk=fields.get("organization", self.key.organization_id)).first():
            return found
        raise NotFound("organization: This key can access no organization with that id.")

    def run_action(self, action: Callable[..., None], shape: type[Input] = Input) -> Response:
        """Call a lifecycle function with the object, the actor and the body's fields. Return the object."""
        instance = self.get_object()
        action(instance, actor=self.scope.actor, **self.parse_body(shape))
        return self.respond(instance)

    def get_filters(self, shape: type[Filters]) -> dict[str, Any]:
        """Return the validated query parameters, with any `project` resolved to a Project."""
        query = self.parse_query(shape)
        return query | {"project": self.scope.get_project(query["project"])} if "project" in query else query

    def get_queryset(self) -> Any:
        return self.scope.restrict(super().get_queryset(), self.organization_column)

    def get_object(self) -> Any:
        return self.record_access(super().get_object())

    def record_access(self, instance: Any) -> Any:
        """Tie the request to its access to this object, record any staff entry, and return the object."""
        lifecycle.record_staff_entry(self.scope, workload_id := get_workload_id(instance))
        if project_id := getattr(instance, "project_id", None):
            self.permit = KeyPermit(self.key.pk, instance.organization_id, project_id, workload_id)
        return instance

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Response:
        """Attach what the response depends on, in case it stays open."""
        response.permit = self.permit
        return super().finalize_response(request, response, *args, **kwargs)


class ResourceViewSet(ListModelMixin, RetrieveModelMixin, ScopedViewSet):
    """Lists and retrieves the objects that the request's API key may access."""

    list_query: type[Filters] | None = None
    """The list's query parameters. Each field's `source` is the lookup that it filters by."""
    hides_deleted = False
    """Whether the list leaves out deleted objects, unless the query names a state."""

    def filter_queryset(self, queryset: Any) -> Any:
        if self.list_query and self.action == "list":
            return self.apply_filters(queryset, self.get_filters(self.list_query))
        return queryset

    def apply_filters(self, queryset: Any, query: dict[str, Any]) -> Any:
        """Return the rows that match `query`, which `list_query` has validated."""
        if self.hides_deleted and "state" not in query:
            queryset = queryset.exclude(state="deleted")
        return queryset.filter(**query)
