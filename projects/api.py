from typing import Any

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from kimo.core.api.views import StateMachineViewSet, verb
from kimo.core.errors import Forbidden
from projects import lifecycle, serializers
from projects.auth import HasKey, IsOwner, IsStaff, ProjectKeysOnlyRead
from projects.models import ApiKey, Member, Organization, Project
from projects.views import ResourceViewSet, ScopedViewSet


class Me(ScopedViewSet):
    open_to = tuple(ApiKey.Only)

    @extend_schema(responses=serializers.MeSerializer)
    def retrieve(self, request: Request) -> Response:
        """Describe the API key that made the request."""
        return Response(serializers.MeSerializer(self.key).data)


class Organizations(ResourceViewSet):
    """An organization is a tenant. It owns members, keys, templates and projects."""

    queryset = Organization.objects.all()
    serializer_class = serializers.OrganizationSerializer
    organization_column = "pk"
    project_column = None

    def get_permissions(self) -> list[HasKey]:
        return [{"create": IsStaff, "partial_update": IsOwner}.get(self.action, HasKey)()]

    @extend_schema(request=serializers.OrganizationInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(serializers.OrganizationInput)
        return self.respond(lifecycle.create_organization(actor=self.scope.actor, **body), 201)

    @extend_schema(request=serializers.OrganizationInput)
    def partial_update(self, request: Request, id: str) -> Response:
        organization = self.get_object()
        settings = self.parse_body(serializers.OrganizationInput, partial=True)
        if "max_sessions" in settings and not self.key.staff:
            raise Forbidden("Only a staff key may set an organization's max_sessions.")
        lifecycle.update_organization(organization, actor=self.scope.actor, **settings)
        return self.respond(organization)


class OwnerOnlyViewSet(ResourceViewSet):
    permission_classes = [IsOwner]
    project_column = None


class Members(OwnerOnlyViewSet):
    """A member is a person with a role in an organization."""

    queryset = Member.objects.select_related("user")
    serializer_class = serializers.MemberSerializer

    @extend_schema(request=serializers.MemberInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(serializers.MemberInput)
        member = lifecycle.add_member(self.get_organization(body), body["email"], body["role"])
        return self.respond(member, 201)

    @extend_schema(request=serializers.RoleInput)
    def partial_update(self, request: Request, id: str) -> Response:
        member = self.get_object()
        lifecycle.change_role(member, self.parse_body(serializers.RoleInput)["role"])
        return self.respond(member)

    def destroy(self, request: Request, id: str) -> Response:
        """Remove the member, and revoke their keys."""
        member = self.get_object()
        lifecycle.remove_member(member)
        return self.respond(member)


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
        if body.get("project"):
            key.project = self.scope.in_organization(organization).get_project(body["project"])
        if "member" in body:
            key.member = get_object_or_404(organization.members, pk=body["member"])
        key.secret = lifecycle.create_key(key)  # type: ignore[attr-defined]
        return Response(serializers.NewKeySerializer(key).data, status=201)

    def destroy(self, request: Request, id: str) -> Response:
        """Revoke the key, and with it the browser logins that it made."""
        lifecycle.revoke_keys(self.get_queryset().filter(pk=id))
        return self.respond(self.get_object())


class Projects(ResourceViewSet, StateMachineViewSet):
    """A project groups workloads. Its name can be used in place of its id."""

    queryset = Project.objects.all()
    serializer_class = serializers.ProjectSerializer
    list_query = serializers.ProjectListQuery
    permission_classes = [ProjectKeysOnlyRead]
    project_column = "pk"

    def get_object(self) -> Project:
        return self.scope.get_project(self.kwargs["id"])

    @extend_schema(request=serializers.ProjectInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(serializers.ProjectInput)
        project = lifecycle.create_project(self.key.organization, actor=self.scope.actor, **body)
        return self.respond(project, 201)

    @extend_schema(request=serializers.ProjectUpdate)
    def partial_update(self, request: Request, id: str) -> Response:
        project = self.get_object()
        settings = self.parse_body(serializers.ProjectUpdate, partial=True)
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
