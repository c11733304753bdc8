"""E2B's calls that create, list and destroy volumes, and the volumes of a sandbox."""

from typing import Any

from django.http import HttpResponse, HttpResponseBase, JsonResponse
from django.urls import re_path
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from environments.compat.e2b.control import ControlViewSet
from environments.compat.e2b.volume_content import VolumeContentViewSet
from environments.kinds.sandboxes.models import Session
from environments.volumes import lifecycle
from environments.volumes.models import Volume
from environments.volumes.mounts import MAX_MOUNTS
from environments.workloads import access_tokens
from environments.workloads.access_tokens import TokenPurpose
from kimo.core.api.fields import Input, NameField
from kimo.core.errors import Invalid, InvalidTransition, TryAgainSoon
from projects.models import Project

# Without E2B_VOLUME_API_URL, the SDK sends files to `api.` and this domain, or with none, to E2B's servers.
UNRESOLVABLE_DOMAIN = "set-e2b-volume-api-url.invalid"
State = Volume.State


class NewVolumeInput(Input):
    name = NameField()


class MountInput(Input):
    name = NameField()
    path = serializers.CharField(trim_whitespace=False)


class SandboxVolumeViewSet(ControlViewSet):
    queryset = Volume.objects.filter(state__in=(State.CREATING, *Volume.billed_states))

    def list(self, request: Request) -> JsonResponse:
        """List the volumes of the project in which the key creates sandboxes."""
        volumes = self.get_queryset().filter(project=self.scope.get_project(None)).order_by("created_at")
        return JsonResponse([{"volumeID": each.pk, "name": each.name} for each in volumes], safe=False)

    def retrieve(self, request: Request, id: str) -> JsonResponse:
        return self._render_with_token(self.get_object(), 200)

    def create(self, request: Request) -> Response:
        """Create a volume of the default size. `finalize_response` makes E2B's response of it."""
        project, name = self.scope.get_project(None), self.parse_body(NewVolumeInput)["name"]
        volume = lifecycle.create(
            project, name=name, size_gib=lifecycle.DEFAULT_SIZE_GIB, actor=self.scope.actor
        )
        return Response({"id": volume.pk}, status=201)

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Any:
        """Turn a creation's response into E2B's. Done here, a replayed creation waits for the disk too."""
        if self.action == "create" and response.status_code == 201:
            volume = Volume.objects.get(pk=response.data["id"])
            response = self.respond_when_settled(volume, lambda volume: self._render_with_token(volume, 201))
        return super().finalize_response(request, response, *args, **kwargs)

    def destroy(self, request: Request, id: str) -> HttpResponseBase:
        """Delete the volume, and wait for that, so that its name can be used again."""
        _check_is_free(volume := self.get_object())
        lifecycle.delete(volume, actor=self.scope.actor)
        return self.respond_when_settled(volume, lambda _: HttpResponse(status=204))

    def _render_with_token(self, volume: Volume, status: int) -> JsonResponse:
        if volume.state == State.ERROR:
            raise InvalidTransition(f"The volume {volume} has failed. {volume.reason}")
        token = access_tokens.make(TokenPurpose.VOLUME, volume.pk, self.key.pk)
        body = {"volumeID": volume.pk, "name": volume.name, "token": token, "domain": UNRESOLVABLE_DOMAIN}
        return JsonResponse(body, status=status)


def mounts_field() -> serializers.Field:
    """Return the field for a new sandbox's `volumeMounts`."""
    return serializers.ListField(child=MountInput(), max_length=MAX_MOUNTS, default=list, allow_null=True)


def resolve_mounts(project: Project, mounts: list[dict[str, str]] | None) -> dict[str, str]:
    """Return the `volume_mounts` of a new sandbox. Raises TryAgainSoon while a volume is about to be free."""
    by_path = {}
    for mount in mounts or ():
        if mount["path"] in by_path:
            raise Invalid.field("volume_mounts", "A path is given twice.")
        _check_is_free(volume := lifecycle.resolve(project, mount["name"], "volume_mounts"))
        by_path[mount["path"]] = volume.pk
    return by_path


def dump_mounts(session: Session) -> list[dict[str, str]]:
    """Return the name and the path of each of the sandbox's volumes. One that is long gone has its id."""
    by_path = session.volumes_by_path
    names = dict(Volume.objects.filter(pk__in=by_path.values()).values_list("pk", "name"))
    return [{"name": names.get(id, id), "path": path} for path, id in sorted(by_path.items())]


def _check_is_free(volume: Volume) -> None:
    """Raise InvalidTransition if a sandbox has the volume, and TryAgainSoon if waiting will free it."""
    session = volume.find_session()
    if session and session.accepts_runs:
        raise InvalidTransition(
            f"The sandbox {session.route_id} has the volume {volume}, which serves one sandbox at a time. "
            "Kill that sandbox first."
        )
    if session or volume.state == State.CREATING:
        raise TryAgainSoon(f"The volume {volume} is still {volume.state}.", volume.pk)


VOLUME, CONTENT = r"^volumes/(?P<id>[^/]+)$", r"^volumecontent/(?P<id>[^/]+)"
content = VolumeContentViewSet.as_view

urlpatterns = [
    re_path(r"^volumes$", SandboxVolumeViewSet.as_view({"get": "list", "post": "create"})),
    re_path(VOLUME, SandboxVolumeViewSet.as_view({"get": "retrieve", "delete": "destroy"})),
    re_path(rf"{CONTENT}/path$", content({"get": "inspect", "patch": "set_attributes", "delete": "remove"})),
    re_path(rf"{CONTENT}/dir$", content({"get": "list_folder", "post": "make_folder"})),
    re_path(rf"{CONTENT}/file$", content({"get": "download", "put": "upload"})),
]
