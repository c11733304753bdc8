from typing import Any

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema, extend_schema_view
from rest_framework.decorators import action
from rest_framework.mixins import ListModelMixin, RetrieveModelMixin
from rest_framework.request import Request
from rest_framework.response import Response

from environments.catalog import contexts, lifecycle, logs, reports
from environments.catalog.models import BUILT, Template
from environments.catalog.serializers import TemplateInput, TemplateQuery, TemplateSerializer
from kimo.core.api.deferred import BYTES, BYTES_ANSWER, Deferred, raw_bytes
from kimo.core.api.pagination import OldestFirst
from kimo.core.api.views import StateMachineViewSet, verb
from kimo.core.errors import NotFound
from kimo.core.storage import objects
from projects.auth import ProjectKeysOnlyRead
from projects.views import ScopedViewSet

OF_A_BUILD = ("logs", "findings", "cancel", "rebuild")
CYCLONEDX = "application/vnd.cyclonedx+json"


@extend_schema_view(list=extend_schema(parameters=[TemplateQuery]))
class Templates(ListModelMixin, RetrieveModelMixin, ScopedViewSet, StateMachineViewSet):
    """What a workload runs. Each object is one version, and never changes. A name means the ready one."""

    queryset = Template.objects.all()
    serializer_class = TemplateSerializer
    permission_classes = [ProjectKeysOnlyRead]
    project_column = None

    def get_object(self) -> Template:
        """A name stands for its ready version. Where a build is meant, or none is ready, for its newest."""
        visible, is_build = self.get_queryset(), self.action in OF_A_BUILD
        if by_id := visible.filter(pk=self.kwargs["id"]).first():
            return by_id
        versions = visible.filter(organization=self.key.organization_id, name=self.kwargs["id"].lower())
        ready = None if is_build else versions.filter(state=Template.State.READY).first()
        found = ready or versions.order_by("created_at").last()
        if not found or (found.state == Template.State.DEPRECATED and not is_build):
            raise NotFound("There is no such template.")
        return found

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset.filter(**self.query(TemplateQuery)) if self.action == "list" else queryset

    @extend_schema(request=TemplateInput)
    def create(self, request: Request) -> Response:
        """A changed definition makes a new version of the name. The same one answers 200."""
        body = self.body(TemplateInput)
        template, is_new = lifecycle.register(
            self.key.organization, actor=self.scope.actor, by_staff=self.key.staff, **body
        )
        return self.answer(template, 201 if is_new else 200)

    @verb()
    def deprecate(self, request: Request, id: str) -> Response:
        """The name stops resolving to this version. Whoever pins its digest can still run it."""
        return self.act(lifecycle.deprecate)

    @verb()
    def cancel(self, request: Request, id: str) -> Response:
        """End its build. It fails, and the version before it stays ready."""
        return self.act(lifecycle.cancel)

    @verb()
    def rebuild(self, request: Request, id: str) -> Response:
        """Make a new version of the same definition, which is built, resolved and scanned afresh."""
        self.body()
        return self.answer(
            lifecycle.rebuild(self.get_object(), actor=self.scope.actor, by_staff=self.key.staff), 201
        )

    @extend_schema(
        parameters=[reports.BuildLogQuery],
        responses={(200, "application/json"): reports.BuildLogSerializer, **BYTES_ANSWER},
    )
    @action(["get"], detail=True, url_path="/logs")
    def logs(self, request: Request, id: str) -> HttpResponseBase:
        """What its steps have said so far."""
        template, query = self.get_object(), self.query(reports.BuildLogQuery)
        if query["follow"]:
            return raw_bytes(logs.follow(template.pk))
        return Response({"logs": "".join(logs.text(template).splitlines(True)[-query.get("lines", 0) :])})

    @extend_schema(responses=reports.FindingSerializer(many=True))
    @action(["get"], detail=True, url_path="/findings", pagination_class=OldestFirst)
    def findings(self, request: Request, id: str) -> Response:
        """What its scan has found, the worst first."""
        page = self.paginate_queryset(self.get_object().findings.all())
        return self.get_paginated_response(reports.FindingSerializer(page, many=True).data)

    @extend_schema(parameters=[reports.SbomQuery], responses={(200, CYCLONEDX): OpenApiTypes.OBJECT})
    @action(["get"], detail=True, url_path="/sbom")
    def sbom(self, request: Request, id: str) -> HttpResponseBase:
        """The packages in its image, as CycloneDX."""
        template = self.get_object()
        image = template.images.get(
            self.query(reports.SbomQuery).get("image", template.definition.image or BUILT)
        )
        if not (image and image.sbom):
            raise NotFound("No SBOM has been made of that image. The template's `steps` say why.")
        return HttpResponse(objects.get(image.sbom), content_type=CYCLONEDX)


class Contexts(ScopedViewSet):
    permission_classes = [ProjectKeysOnlyRead]

    @extend_schema(request=BYTES, responses=reports.ContextSerializer)
    def upload(self, request: Request) -> Deferred:
        """A tar archive for a template's `context` or `archive`. It is kept for a day, or as long as that."""
        assert isinstance(request._request, ASGIRequest)
        organization_id, body = self.key.organization_id, request._request.scope["body"]
        contexts.check_room(organization_id, int(request.headers.get("Content-Length") or 0))

        async def work() -> HttpResponseBase:
            return JsonResponse(reports.ContextSerializer(await contexts.add(organization_id, body)).data)

        return Deferred(work)
