from typing import Any

from django.urls import URLPattern, re_path

from environments.compat.ctfd import api

MANY: Any = {"get": "list", "post": "create"}
ONE: Any = {"get": "retrieve", "patch": "partial_update", "delete": "destroy"}

# The plugin appends a route to its address as text, so a final slash there is doubled.
urlpatterns: list[URLPattern] = [
    re_path(r"^(?:/)?healthcheck/?$", api.Health.as_view({"get": "retrieve"})),
    re_path(r"^(?:/)?api/v1/challenge/?$", api.Challenges.as_view(MANY)),
    re_path(r"^(?:/)?api/v1/challenge/(?P<number>[^/]+)/?$", api.Challenges.as_view(ONE)),
    re_path(r"^(?:/)?api/v1/instance/?$", api.Launches.as_view(MANY)),
    re_path(r"^(?:/)?api/v1/instance/(?P<number>[^/]+)/(?P<source>[^/]+)/?$", api.Launches.as_view(ONE)),
    re_path(r"", api.no_such_route),
]
