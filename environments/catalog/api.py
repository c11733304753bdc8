from django.http import HttpResponse, HttpResponseBase, JsonResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from environments.catalog import contexts, lifecycle, logs, reports
from environments.catalog.models import BUILT_IMAGE, Template
from environments.catalog.serializers import TemplateInput, TemplateQuery, TemplateSerializer
from kimo.core.api.deferred import BINARY_REQUEST, BINARY_RESPONSE, DeferredResponse, stream_bytes
from kimo.core.api.pagination import OldestFirstPagination
from kimo.core.api.views import StateMachineViewSet, route, verb
from kimo.core.errors import NotFound
from kimo.core.storage import objects
from projects.auth import ProjectKeysOnlyRead
from projects.views import ResourceViewSet, ScopedViewSet

BUILD_ACTIONS = ("logs", "findings", "cancel", "rebuild")
CYCLONEDX = "application/vnd.cyclonedx+json"


class Templates(ResourceViewSet, StateMachineViewSet):
    """What a workload runs. Each object is one version, and never changes. A name means the ready one."""

    queryset = Template.objects.all()
    serializer_class = TemplateSerializer
    list_query = TemplateQuery
    permission_classes = [ProjectKeysOnlyRead]

    def get_object(self) -> Template:
        """Return the version that the URL's id or name refers to, or raise NotFound.

        A name means its ready version, or else its newest unless that is deprecated. For an action on a
        build, a name always means its newest version.
        """
        visible, is_build = self.get_queryset(), self.action in BUILD_ACTIONS
        if by_id := visible.filter(pk=self.kwargs["id"]).first():
            return by_id
        versions = visible.filter(organization=self.key.organization_id, name=self.kwargs["id"].lower())
        ready = None if is_build else versions.filter(state=Template.State.READY).first()
        found = ready or versions.order_by("created_at").last()
        if not found or (found.state == Template.State.DEPRECATED and not is_build):
            raise NotFound("There is no such template.")
        return found

    @extend_schema(request=TemplateInput)
    def create(self, request: Request) -> Response:
        """Create a new version of the name. If the definition is unchanged, return that version with 200."""
        body = self.parse_body(TemplateInput)
        template, is_new = lifecycle.register(
            self.key.organization, actor=self.scope.actor, by_staff=self.key.staff, **body
        )
        return self.respond(template, 201 if is_new else 200)

    @verb()
    def deprecate(self, request: Request, id: str) -> Response:
        """Stop the name from resolving to this version. The version can still be run by its digest."""
        return self.run_action(lifecycle.deprecate)

    @verb()
    def cancel(self, request: Request, id: str) -> Response:
        """Cancel the version's build. The version fails, and the previous one stays ready."""
        return self.run_action(lifecycle.cancel)

    @verb()
    def rebuild(self, request: Request, id: str) -> Response:
        """Make a new version of the same definition, which is built, resolved and scanned afresh."""
        self.parse_body()
        template = lifecycle.rebuild(self.get_object(), actor=self.scope.actor, by_staff=self.key.staff)
        return self.respond(template, 201)

    @route(
        "/logs",
        response={(200, "application/json"): reports.BuildLogSerializer, **BINARY_RESPONSE},
        query=reports.BuildLogQuery,
    )
    def logs(self, request: Request, id: str) -> HttpResponseBase:
        """Return the version's build log so far, or with `follow`, stream it until the build ends."""
        template, query = self.get_object(), self.parse_query(reports.BuildLogQuery)
        if query["follow"]:
            return stream_bytes(logs.follow(template.pk))
        lines = logs.read_text(template).splitlines(keepends=True)
        return Response({"logs": "".join(lines[-query.get("lines", 0) :])})

    @route("/findings", response=reports.FindingSerializer(many=True), pagination_class=OldestFirstPagination)
    def findings(self, request: Request, id: str) -> Response:
        """List the vulnerabilities that the version's scan has found, the worst first."""
        return self.respond_with_page(self.get_object().findings.all(), reports.FindingSerializer)

    @route("/sbom", response={(200, CYCLONEDX): OpenApiTypes.OBJECT}, query=reports.SbomQuery)
    def sbom(self, request: Request, id: str) -> HttpResponseBase:
        """Return the packages in one of the version's images, as a CycloneDX SBOM."""
        template, query = self.get_object(), self.parse_query(reports.SbomQuery)
        image = template.images.get(query.get("image", template.definition.image or BUILT_IMAGE))
        if not (image and image.sbom):
            raise NotFound("No SBOM has been made of that image. The template's `steps` say why.")
        return HttpResponse(objects.get(image.sbom), content_type=CYCLONEDX)


class Contexts(ScopedViewSet):
    permission_classes = [ProjectKeysOnlyRead]

    @extend_schema(request=BINARY_REQUEST, responses=reports.ContextSerializer)
    def upload(self, request: Request) -> DeferredResponse:
        """Upload a tar archive for a template's `context` or `archive`. If unused, it expires after a day."""
        organization_id = self.key.organization_id
        body = request.scope["body"]  # type: ignore[attr-defined]  # DRF proxies it from the ASGIRequest.
        contexts.check_limits(organization_id, int(request.headers.get("Content-Length") or 0))

        async def store_body() -> HttpResponseBase:
            context = await lifecycle.add_context(organization_id, body)
            return JsonResponse(reports.ContextSerializer(context).data)

        return DeferredResponse(store_body)
