"""E2B's calls that build, tag and describe templates."""

from functools import partial
from typing import Any
from urllib.parse import urlencode

from django.contrib.auth.models import AnonymousUser
from django.db.models import Q
from django.http import HttpResponse, HttpResponseBase, JsonResponse
from django.urls import reverse
from rest_framework.authentication import BaseAuthentication
from rest_framework.request import Request

from environments.catalog import contexts
from environments.catalog import lifecycle as catalog
from environments.catalog.models import Template
from environments.compat.e2b.control import ControlViewSet
from environments.compat.e2b.inputs import PageQuery
from environments.compat.e2b.templates import inputs, lifecycle, names, outputs, upload_lifecycle
from environments.compat.e2b.templates.models import TemplateBuild
from kimo.core.api.deferred import DeferredResponse
from kimo.core.db.connections import in_thread
from kimo.core.errors import Invalid, InvalidTransition, NotFound
from projects.auth import NoProjectKeys, ProjectKeysOnlyRead
from projects.models import ApiKey


class CatalogViewSet(ControlViewSet):
    """The base of the calls about templates, which a key that is limited to projects may only read."""

    permission_classes = [ProjectKeysOnlyRead]

    def resolve(self, reference: str) -> Template:
        """Return the version that a name with an optional tag means. Raises NotFound."""
        try:
            return names.resolve(self.key.organization_id, reference)
        except (Invalid, InvalidTransition) as error:
            raise NotFound(error.message) from None

    def find_ready(self, name: str) -> Template:
        """Return the version that a tag names, or with none, the name's ready one. Raises NotFound."""
        if ":" in name or "@" in name:
            return self.resolve(name)
        try:
            return catalog.resolve(self.key.organization_id, names.to_kimo_name(name))
        except (Invalid, InvalidTransition):
            raise NotFound(f"There is no template {name[:200]!r}.") from None


class E2BTemplateViewSet(CatalogViewSet):
    queryset = Template.objects.all()
    repeatable = ("request_build", "assign_tags")

    def list(self, request: Request) -> JsonResponse:
        ready = self.get_queryset().filter(state=Template.State.READY)
        return self.paginate(ready, self.parse_query(PageQuery), outputs.dump_template)

    def retrieve(self, request: Request, id: str) -> JsonResponse:
        return JsonResponse(outputs.dump_template(self.find_ready(id)))

    def request_build(self, request: Request) -> JsonResponse:
        build = lifecycle.request_build(self.key.organization_id, **self.parse_body(inputs.BuildRequestInput))
        return JsonResponse(outputs.dump_request(build), status=202)

    def find_alias(self, request: Request, id: str) -> JsonResponse:
        return JsonResponse({"templateID": self.find_ready(id).name, "public": False})

    def list_tags(self, request: Request, id: str) -> JsonResponse:
        assignments = names.current_tags(self.key.organization_id, self.find_ready(id).name)
        return JsonResponse([outputs.dump_tag(each) for each in assignments], safe=False)

    def assign_tags(self, request: Request) -> JsonResponse:
        body = self.parse_body(inputs.TagAssignmentInput)
        build_id = names.build_id_of(version := self.resolve(body["target"]))
        lifecycle.assign_tags(version, build_id, body["tags"])
        return JsonResponse({"buildID": build_id, "tags": body["tags"]}, status=201)

    def remove_tags(self, request: Request) -> HttpResponse:
        body = self.parse_body(inputs.TagRemovalInput)
        lifecycle.remove_tags(self.key.organization_id, self.find_ready(body["name"]).name, body["tags"])
        return HttpResponse(status=204)


class TemplateBuildViewSet(CatalogViewSet):
    queryset = TemplateBuild.objects.select_related("version")
    permission_classes = [NoProjectKeys]  # type: ignore[list-item]
    repeatable = ("start",)

    def list(self, request: Request, name: str) -> JsonResponse:
        query = self.parse_query(inputs.BuildListQuery)
        builds = self.get_queryset().filter(name=names.to_kimo_name(name))
        if not builds.exists():
            self.find_ready(name)
        if statuses := query.get("statuses"):
            states = [
                state for each in statuses.split(",") for state in outputs.STATES_BY_STATUS.get(each, ())
            ]
            is_waiting = Q(version=None) if "waiting" in statuses else Q()
            builds = builds.filter(Q(version__state__in=states) | is_waiting)
        if tags := query.get("tags"):
            assignments = names.current_tags(self.key.organization_id, name).filter(
                tag__in=tags.lower().split(",")
            )
            builds = builds.filter(pk__in=[each.build_id for each in assignments])
        return self.paginate(builds, query, outputs.dump_build)

    def start(self, request: Request, name: str, id: str) -> DeferredResponse:
        """Start the build with the steps in the body. Another thread puts its context together."""
        by: dict[str, Any] = {"actor": self.scope.actor, "by_staff": self.key.staff}
        start = partial(
            lifecycle.start_build, self.get_object(), **self.parse_body(inputs.BuildStartInput), **by
        )

        async def respond() -> HttpResponseBase:
            await in_thread(contexts.executor, start)
            return HttpResponse(status=202)

        return DeferredResponse(respond, self.render_error)

    def status(self, request: Request, name: str, id: str) -> JsonResponse:
        offset = self.parse_query(inputs.BuildStatusQuery)["logsOffset"]
        return JsonResponse(outputs.dump_status(self.get_object(), offset))


class UploadUrlViewSet(ControlViewSet):
    queryset = TemplateBuild.objects.all()
    permission_classes = [NoProjectKeys]

    def retrieve(self, request: Request, name: str, files_hash: str) -> JsonResponse:
        """Return whether the files of that hash are there, and a URL that takes them without a key."""
        if not self.get_queryset().filter(name=name).exists():
            raise NotFound("No build of that template has been requested.")
        query = urlencode({"signature": upload_lifecycle.make_signature(self.key, files_hash)})
        is_present = upload_lifecycle.find(self.key.organization_id, files_hash) is not None
        url = request.build_absolute_uri(f"{reverse('e2b-upload')}?{query}")
        return JsonResponse({"present": is_present, "url": url}, status=201)


class UploadSignatureAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[AnonymousUser, ApiKey]:
        return AnonymousUser(), upload_lifecycle.read_signature(request.query_params.get("signature", ""))[0]


class CopiedFilesViewSet(ControlViewSet):
    authentication_classes = [UploadSignatureAuthentication]  # type: ignore[list-item]
    permission_classes = [NoProjectKeys]

    def upload(self, request: Request) -> DeferredResponse:
        key, files_hash = upload_lifecycle.read_signature(request.query_params["signature"])
        organization_id = key.organization_id
        body = request.scope["body"]  # type: ignore[attr-defined]  # DRF proxies it from the ASGIRequest.
        upload_lifecycle.check_limits(organization_id, int(request.headers.get("Content-Length") or 0))

        async def store_body() -> HttpResponseBase:
            await upload_lifecycle.receive(organization_id, files_hash, body)
            return HttpResponse()

        return DeferredResponse(store_body, self.render_error)
