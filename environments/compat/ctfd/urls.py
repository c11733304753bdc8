from typing import Any

from django.urls import re_path

from environments.compat.ctfd import api

LIST: Any = {"get": "list", "post": "create"}
DETAIL: Any = {"get": "retrieve", "patch": "partial_update", "delete": "destroy"}

# The plugin appends a route to its address as text, so a final slash there is doubled.
V1 = r"^(?:/)?api/v1"

urlpatterns = [
    re_path(r"^(?:/)?healthcheck/?$", api.PluginHealthViewSet.as_view({"get": "retrieve"})),
    re_path(rf"{V1}/challenge/?$", api.ChallengeViewSet.as_view(LIST)),
    re_path(rf"{V1}/challenge/(?P<number>[^/]+)/?$", api.ChallengeViewSet.as_view(DETAIL)),
    re_path(rf"{V1}/instance/?$", api.LaunchViewSet.as_view(LIST)),
    re_path(rf"{V1}/instance/(?P<number>[^/]+)/(?P<source>[^/]+)/?$", api.LaunchViewSet.as_view(DETAIL)),
    re_path(r"", api.no_such_route),
]
