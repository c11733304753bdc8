from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from environments.kinds.workspaces.launches import lifecycle
from environments.kinds.workspaces.models import LaunchLink
from kimo.core.api.fields import DurationField, Filters, Input, NameField
from projects.views import ResourceViewSet


class LaunchLinkInput(Input):
    project = NameField(required=False)
    template = serializers.CharField(
        max_length=200, help_text="A name. New environments get its ready version."
    )
    agent_ttl_s = DurationField(required=False, help_text="For the environments that it makes.")
    app_ttl_s = DurationField(required=False, help_text="For the environments that it makes.")


class LaunchLinkSerializer(serializers.ModelSerializer):
    template = serializers.CharField(source="template_name")
    url = serializers.CharField(help_text="Add `?path=` to open a certain page of the app.")

    class Meta:
        model = LaunchLink
        fields = (
            "id",
            "organization",
            "project",
            "template",
            "url",
            "agent_ttl_s",
            "app_ttl_s",
            "created_at",
        )


class LaunchLinkQuery(Filters):
    project = NameField()


class LaunchLinks(ResourceViewSet):
    """A launch link signs a visitor in, and takes them to their own environment of one template."""

    queryset = LaunchLink.objects.all()
    serializer_class = LaunchLinkSerializer
    list_query = LaunchLinkQuery

    @extend_schema(request=LaunchLinkInput)
    def create(self, request: Request) -> Response:
        body = self.parse_body(LaunchLinkInput)
        project = self.scope.get_project(body.pop("project", None), own=True)
        return self.respond(lifecycle.create(project, **body), 201)

    def destroy(self, request: Request, id: str) -> Response:
        """Delete the link. The environments that it has made stay."""
        return self.run_action(lifecycle.delete)
