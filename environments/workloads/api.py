from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from environments.workloads import kinds
from environments.workloads.pod_list import PodEntry, read_pods
from environments.workloads.resource_list import WorkloadResources, list_resources
from environments.workloads.serializers import ResourceLimitsSerializer, ResourceSampleSerializer
from kimo.core.api.fields import ChoiceField, Filters, NameField
from projects.views import ScopedViewSet


class PodSerializer(serializers.Serializer):
    name = serializers.CharField(source="pod.name")
    uid = serializers.CharField(source="pod.uid")
    kind = serializers.CharField(source="pod.ref.owner.kind")
    owner = serializers.CharField(source="pod.ref.owner.id")
    project = serializers.CharField(source="pod.ref.owner.project", help_text="Empty for a spare.")
    role = serializers.CharField(source="pod.ref.role")
    generation = serializers.IntegerField(source="pod.ref.generation")
    phase = serializers.CharField(source="pod.phase")
    ready = serializers.BooleanField(source="pod.serving")
    terminating_since = serializers.DateTimeField(source="pod.terminating_since", allow_null=True)
    reason = serializers.CharField(source="pod.reason")
    detail = serializers.CharField(source="pod.describe_status")
    restarts = serializers.IntegerField(source="pod.restarts")
    node = serializers.CharField(source="pod.node")
    ip = serializers.CharField(source="pod.ip")
    created_at = serializers.DateTimeField(source="pod.created_at")
    age_s = serializers.IntegerField()
    keep_alive = serializers.DictField(source="owner.keep_alive", allow_null=True)


class PodQuery(Filters):
    project = serializers.CharField()
    owner = serializers.CharField()
    helpers = serializers.BooleanField(default=False, help_text="Also the pods that work on workspaces.")


class Pods(ScopedViewSet):
    """Pods, read live from the runtime. Kimo stores nothing about them."""

    serializer_class = PodSerializer

    @extend_schema(parameters=[PodQuery])
    def list(self, request: Request) -> Response:
        """List all pods that the key may see, on one page."""
        query = self.parse_query(PodQuery)
        project_id = self.scope.get_project(query["project"]).pk if "project" in query else None

        def is_shown(entry: PodEntry) -> bool:
            owner = entry.pod.ref.owner
            return project_id in (None, owner.project) and query.get("owner") in (None, owner.id)

        entries = filter(is_shown, read_pods(self.scope, helpers=query["helpers"]))
        return Response({"results": PodSerializer(entries, many=True).data, "next": None})


class WorkloadResourcesSerializer(serializers.Serializer):
    id = serializers.CharField(source="workload.pk")
    kind = serializers.CharField(source="workload.kind")
    name = serializers.SerializerMethodField(help_text="Its name, or its id if it has none.")
    project = serializers.CharField(source="workload.project_id")
    state = serializers.CharField(source="workload.state")
    limits = ResourceLimitsSerializer()
    latest = ResourceSampleSerializer(allow_null=True, help_text="The last sample, unless it is 30 s old.")

    def get_name(self, entry: WorkloadResources) -> str:
        return getattr(entry.workload, "name", "") or str(entry.workload)


class ResourcesQuery(Filters):
    project = NameField()
    kind = ChoiceField(sorted(kinds.registry))


class Resources(ScopedViewSet):
    """The CPU, memory and disk that running workloads use."""

    serializer_class = WorkloadResourcesSerializer
    user_actions = ("list",)

    @extend_schema(parameters=[ResourcesQuery])
    def list(self, request: Request) -> Response:
        """List the latest figures of all running workloads that the key may see, on one page."""
        entries = list_resources(self.scope, **self.get_filters(ResourcesQuery))
        return Response({"results": WorkloadResourcesSerializer(entries, many=True).data, "next": None})
