from typing import Any

from django.urls import re_path
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.request import Request
from rest_framework.response import Response

from environments.catalog import lifecycle as catalog
from environments.kinds.challenges import flags, lifecycle, serializers
from environments.kinds.challenges.models import LIVE, Instance
from environments.runs.api.exec_targets import EXEC_ACTIONS, ExecViewSet
from environments.runs.api.files import FILE_ACTIONS
from environments.workloads.serializers import ProjectQuery
from kimo.core.api.routing import Router
from kimo.core.api.views import route, verb
from kimo.core.errors import Forbidden, NotFound
from projects.models import ApiKey
from projects.views import ScopedViewSet

by_name = extend_schema(parameters=[ProjectQuery])
ACTIONS_BY_NAME = ("retrieve", "destroy", "extend", "restart", "logs", "resources", "trace")


@extend_schema_view(**dict.fromkeys(ACTIONS_BY_NAME, by_name))
class Instances(ExecViewSet):
    """One team's copy of a challenge. A name can stand in for an id, and means the team's newest."""

    queryset = Instance.objects.select_related("project", "seat").prefetch_related("template")
    serializer_class = serializers.InstanceSerializer
    list_query = serializers.InstanceQuery
    open_to = (ApiKey.Only.INSTANCES,)

    def check_permissions(self, request: Request) -> None:
        """Raise Forbidden if a CTF platform's key asks for runs, files or terminals."""
        super().check_permissions(request)
        if self.key.only and self.action in EXEC_ACTIONS:
            raise Forbidden(f"This key is only for managing {self.key.only}, and cannot reach inside them.")

    def wake_target(self) -> Instance:
        """Return the requested instance, after checking that commands can be run in it."""
        instance = self.get_object()
        lifecycle.prepare_for_exec(instance, actor=self.scope.actor, for_files=self.action in FILE_ACTIONS)
        return instance

    def get_object(self) -> Instance:
        """Return the instance with the URL's id, or else the live or newest one with that name."""
        id_or_name, visible = self.kwargs["id"].strip().lower(), self.get_queryset()
        if instance := visible.filter(pk=id_or_name).first():
            return self.record_access(instance)
        project = self.scope.get_project(self.parse_query(ProjectQuery).get("project"))
        named = visible.filter(seat__project=project, seat__name=id_or_name)
        if instance := named.filter(LIVE).first() or named.order_by("-created_at").first():
            return self.record_access(instance)
        raise NotFound(f"No instance has this id, or this name in the project {project.name!r}.")

    def apply_filters(self, queryset: Any, query: dict[str, Any]) -> Any:
        if "live" in query:
            queryset = queryset.filter(LIVE if query.pop("live") else ~LIVE)
        return super().apply_filters(queryset, query)

    @extend_schema(
        request=serializers.InstanceInput, responses=dict.fromkeys([200, 201], serializers.InstanceSerializer)
    )
    def create(self, request: Request) -> Response:
        """Launch an instance. If the team has a live one of this template, return that one with 200."""
        body = self.parse_body(serializers.InstanceInput)
        project = self.scope.get_project(body.pop("project", request.query_params.get("project")), own=True)
        instance, is_new = lifecycle.launch(project, actor=self.scope.actor, **body)
        return self.respond(instance, 201 if is_new else 200)

    def destroy(self, request: Request, id: str) -> Response:
        """End the instance now. The team can launch another, and this one's flag stays correct."""
        return self.run_action(lifecycle.delete)

    @route("/extend", serializers.ExtendInput, methods=["patch"])
    def extend(self, request: Request, id: str) -> Response:
        """Set the instance's whole lifetime, counted from `started_at`."""
        return self.run_action(lifecycle.extend, serializers.ExtendInput)

    @verb()
    def restart(self, request: Request, id: str) -> Response:
        """Replace the instance's pod and files. The flag, endpoint and expiry stay."""
        return self.run_action(lifecycle.restart)


class Flags(ScopedViewSet):
    repeatable = ("check",)
    open_to = (ApiKey.Only.INSTANCES,)

    @extend_schema(request=serializers.FlagInput, responses=serializers.VerdictSerializer)
    def check(self, request: Request) -> Response:
        """Check whether a flag is one that the team was given for the challenge, or another team's."""
        body = self.parse_body(serializers.FlagInput)
        project = self.scope.get_project(body.get("project", request.query_params.get("project")))
        template_name = catalog.resolve_name(project.organization_id, body["template"])
        return Response(flags.check(project, template_name, body["team"], body["flag"])._asdict())


router = Router()
router.register("instances", Instances, "instance")
urlpatterns = [*router.urls, re_path(r"^flags:check/?$", Flags.as_view({"post": "check"}, basename="flag"))]
