from collections.abc import Iterable
from typing import Any

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from kimo.core.api.views import StateMachineViewSet, route, verb
from kimo.core.errors import Forbidden
from projects import lifecycle, quotas, serializers
from projects.access import MinRole
from projects.auth import HasKey, IsOwner, IsStaff, ProjectKeysOnlyRead
from projects.deletion import lifecycle as deletion
from projects.models import ApiKey, Member, Organization, Project
from projects.views import ResourceViewSet, ScopedViewSet


class Me(ScopedViewSet):
    open_to = tuple(ApiKey.Only)
    user_actions = repeatable = ("retrieve", "revoke")

    @extend_schema(responses=serializers.MeSerializer)
    def retrieve(self, request: Request) -> Response:
        """Describe the API key that made the request."""
        return Response(serializers.MeSerializer(self.key).data)

    @extend_schema(request=None, responses=serializers.MeSerializer)
    def revoke(self, request: Request) -> Response:
        """Revoke the key that made the request, if it is a person's."""
        if not self.key.member_id:
            raise Forbidden("This key is the organization's. An owner can revoke it at /keys.")
        lifecycle.revoke_keys(ApiKey.objects.filter(pk=self.key.pk))
        return self.retrieve(request)


class TenancyViewSet(ResourceViewSet):
    """The routes that an organization and a project both have."""

    @extend_schema(parameters=[serializers.ConfirmationQuery])
    def destroy(self, request: Request, id: str) -> Response:
        """Stop all that runs in it now, and delete it with all its data at `delete_at`. Invoices stay."""
        tenancy = self.get_object()
        fields = self.parse_query(serializers.ConfirmationQuery) | self.parse_body(
            serializers.ConfirmationInput
        )
        deletion.schedule(tenancy, actor=self.scope.actor, **fields)
        return self.respond(tenancy)

    @verb()
    def undelete(self, request: Request, id: str) -> Response:
        """Cancel its deletion, before `delete_at`."""
        return self.run_action(deletion.cancel)

    @route("/quota", response=serializers.QuotaUseSerializer)
    def quota(self, request: Request, id: str) -> Response:
        """Return its quota, and how much of that is in use."""
        tenancy = self.get_object()
        shown = {"quota": tenancy.quota, "used": quotas.count_for(tenancy)._asdict()}
        return Response(serializers.QuotaUseSerializer(shown).data)


class Organizations(TenancyViewSet):
    """An organization is a tenant. It owns members, keys, templates and projects."""

    queryset = Organization.objects.all()
    serializer_class = serializers.OrganizationSerializer
    list_query = serializers.OrganizationListQuery

    def get_permissions(self) -> list[HasKey]:
        if self.action in ("list", "retrieve", "quota"):
            return [HasKey()]
        return [IsStaff() if self.action == "create" else IsOwner()]

    def apply_filters(self, queryset: Any, query: dict[str, Any]) -> Any:
        return queryset.filter(deleted_at__isnull=not query.get("deleted"))

    @extend_schema(request=serializers.OrganizationInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(serializers.OrganizationInput)
        return self.respond(lifecycle.create_organization(actor=self.scope.actor, **body), 201)

    @extend_schema(request=serializers.OrganizationInput)
    def partial_update(self, request: Request, id: str) -> Response:
        organization = self.get_object()
        settings = self.parse_body(serializers.OrganizationInput, partial=True)
        if settings.keys() & {"quota", "max_sessions"} and not self.key.staff:
            raise Forbidden("Only a staff key may set an organization's quota or max_sessions.")
        lifecycle.update_organization(organization, actor=self.scope.actor, **settings)
        return self.respond(organization)


class OwnerOnlyViewSet(ResourceViewSet):
    permission_classes = [IsOwner]


class Members(OwnerOnlyViewSet):
    """A member is a person with a role in an organization."""

    queryset = Member.objects.select_related("user")
    serializer_class = serializers.MemberSerializer

    @extend_schema(request=serializers.MemberInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(serializers.MemberInput)
        member = lifecycle.add_member(
            self.get_organization(body), body["email"], body["role"], body.get("projects")
        )
        return self.respond(member, 201)

    @extend_schema(request=serializers.RoleInput)
    def partial_update(self, request: Request, id: str) -> Response:
        return self.run_action(lifecycle.update_member, serializers.RoleInput)

    def destroy(self, request: Request, id: str) -> Response:
        """Remove the member, revoke their keys, and disable their webhooks. Their environments stay."""
        return self.run_action(lifecycle.remove_member)


class ApiKeys(OwnerOnlyViewSet):
    """An API key authenticates requests. Only a hash of its secret is stored."""

    queryset = ApiKey.objects.select_related("member")
    serializer_class = serializers.KeySerializer
    list_query = serializers.KeyQuery

    def get_queryset(self) -> Any:
        keys = super().get_queryset()
        return keys if self.key.staff else keys.filter(staff=False)

    @extend_schema(request=serializers.KeyInput, responses={201: serializers.NewKeySerializer})
    def create(self, request: Request) -> Response:
        body = self.parse_body(serializers.KeyInput)
        if body["staff"] and not self.key.staff:
            raise Forbidden("Only a staff key may create a staff key.")
        organization = self.get_organization(body)
        key = ApiKey(name=body["name"], organization=organization, staff=body["staff"], only=body["only"])
        key.expires_at, key.created_by = body.get("expires_at"), self.scope.actor
        if body.get("project"):
            key.project = self.scope.in_organization(organization.pk).get_project(body["project"])
        if "member" in body:
            key.member = get_object_or_404(organization.members, pk=body["member"])
        key.secret = lifecycle.create_key(key)  # type: ignore[attr-defined]
        return Response(serializers.NewKeySerializer(key).data, status=201)

    def destroy(self, request: Request, id: str) -> Response:
        """Revoke the key, and with it the browser logins that it made."""
        lifecycle.revoke_keys(self.get_queryset().filter(pk=id))
        return self.respond(self.get_object())


class Projects(TenancyViewSet, StateMachineViewSet):
    """A project groups workloads. Its name can be used in place of its id."""

    queryset = Project.objects.filter(deleted_at=None)
    serializer_class = serializers.ProjectSerializer
    list_query = serializers.ProjectListQuery
    permission_classes = [ProjectKeysOnlyRead]

    def get_permissions(self) -> Any:
        return [IsOwner()] if self.action in ("destroy", "undelete") else super().get_permissions()

    def get_object(self) -> Project:
        return self.scope.get_project(self.kwargs["id"])

    @extend_schema(request=serializers.ProjectInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(serializers.ProjectInput)
        self._check_may_set_limits(name for name, value in body.items() if value is not None)
        project = lifecycle.create_project(self.key.organization, actor=self.scope.actor, **body)
        return self.respond(project, 201)

    @extend_schema(request=serializers.ProjectUpdate)
    def partial_update(self, request: Request, id: str) -> Response:
        project = self.get_object()
        settings = self.parse_body(serializers.ProjectUpdate, partial=True)
        self._check_may_set_limits(settings)
        lifecycle.update_project(project, actor=self.scope.actor, **settings)
        return self.respond(project)

    @verb(serializers.ReasonInput, permission_classes=[IsStaff])
    def disable(self, request: Request, id: str) -> Response:
        """Stop everything in the project, and let nothing start. Its data stays."""
        return self.run_action(lifecycle.disable_project, serializers.ReasonInput)

    @verb(serializers.ReasonInput, permission_classes=[IsStaff])
    def enable(self, request: Request, id: str) -> Response:
        """Let work start again. Environments wake on their next request."""
        return self.run_action(lifecycle.enable_project, serializers.ReasonInput)

    def _check_may_set_limits(self, fields: Iterable[str]) -> None:
        """Raise Forbidden if any of these fields is a cap or a quota, unless the key is an owner's."""
        if (limits := sorted(set(fields) & set(lifecycle.LIMITS))) and not self.scope.has_role(MinRole.OWNER):
            raise Forbidden(f"Only an owner's key may set {' or '.join(limits)}.")
