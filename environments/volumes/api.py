from typing import Any

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from billing.costs import CostField
from environments.guest.client import Location
from environments.runs.api.files import FilesViewSet
from environments.volumes import lifecycle
from environments.volumes.files import VolumeFiles
from environments.volumes.models import LIVE, Volume
from kimo.core.api.fields import ChoiceField, Filters, Input, NameField, OrNullField
from projects.views import ResourceViewSet

MAX_SIZE_GIB = 16384


class VolumeInput(Input):
    project = NameField(required=False)
    name = NameField(required=False)
    size_gib = serializers.IntegerField(
        min_value=1, max_value=MAX_SIZE_GIB, default=lifecycle.DEFAULT_SIZE_GIB
    )


class VolumeSerializer(serializers.ModelSerializer):
    cost = CostField()
    session_id = OrNullField(help_text="The session that it is attached to.")

    class Meta:
        model = Volume
        fields = (
            *("id", "organization", "project", "name", "size_gib", "state", "reason"),
            *("session_id", "cost", "created_at", "changed_at"),
        )


class VolumeQuery(Filters):
    state = ChoiceField(Volume.State.values, help_text="All but deleted, unless given.")
    project = NameField()
    name = NameField(source="name__iexact")


class VolumeViewSet(ResourceViewSet, FilesViewSet):
    """Disks that outlive sessions, and serve one at a time. A name can stand in for an id."""

    queryset = Volume.objects.all()
    serializer_class = VolumeSerializer
    list_query = VolumeQuery
    hides_deleted = True

    def get_object(self) -> Volume:
        """Return the volume with the URL's id, or with that name in `?project=` or the default project."""
        visible, id_or_name = self.get_queryset(), self.kwargs["id"]
        if volume := visible.filter(pk=id_or_name).first():
            return self.record_access(volume)
        project = self.scope.get_project(self.request.query_params.get("project"))
        return self.record_access(get_object_or_404(visible, LIVE, project=project, name__iexact=id_or_name))

    def wake_target(self) -> VolumeFiles:
        return VolumeFiles(self.get_object())

    def _locate(self, query: dict[str, Any]) -> Location:
        """Return the location in the volume. It has only one root, so the query's `at` is ignored."""
        return self.wake_target().locate(self.get_raw_path())

    @extend_schema(request=VolumeInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(VolumeInput)
        project = self.scope.get_project(body.pop("project", None), own=True)
        return self.respond(lifecycle.create(project, actor=self.scope.actor, **body), 201)

    def destroy(self, request: Request, id: str) -> Response:
        """Delete the volume and its data, for good. It must be available."""
        return self.run_action(lifecycle.delete)
