from django.urls import re_path

from environments.compat.e2b.templates.api import (
    CopiedFilesViewSet,
    E2BTemplateViewSet,
    TemplateBuildViewSet,
    UploadUrlViewSet,
)
from environments.compat.e2b.templates.inputs import FILES_HASH

TEMPLATE = r"templates/(?P<name>[^/]+)"
BUILD = rf"{TEMPLATE}/builds/(?P<id>[^/]+)"

urlpatterns = [
    re_path(r"^v[23]/templates$", E2BTemplateViewSet.as_view({"get": "list", "post": "request_build"})),
    re_path(
        rf"^{TEMPLATE}/files/(?P<files_hash>{FILES_HASH})$", UploadUrlViewSet.as_view({"get": "retrieve"})
    ),
    re_path(r"^uploads$", CopiedFilesViewSet.as_view({"put": "upload"}), name="e2b-upload"),
    re_path(rf"^v2/{BUILD}$", TemplateBuildViewSet.as_view({"post": "start"})),
    re_path(rf"^{BUILD}/status$", TemplateBuildViewSet.as_view({"get": "status"})),
    re_path(r"^templates/aliases/(?P<id>.+)$", E2BTemplateViewSet.as_view({"get": "find_alias"})),
    re_path(rf"^{TEMPLATE}/builds$", TemplateBuildViewSet.as_view({"get": "list"})),
    re_path(r"^v2/templates/(?P<id>[^/]+)$", E2BTemplateViewSet.as_view({"get": "retrieve"})),
    re_path(
        r"^templates/tags$", E2BTemplateViewSet.as_view({"post": "assign_tags", "delete": "remove_tags"})
    ),
    re_path(r"^templates/(?P<id>[^/]+)/tags$", E2BTemplateViewSet.as_view({"get": "list_tags"})),
]
