from typing import Any

from rest_framework.routers import DynamicRoute, Route, SimpleRouter


class Router(SimpleRouter):
    """`/things/{id}:verb` for actions, `/things/{id}/noun` for what is read; a final slash is optional."""

    routes = [
        Route(r"^{prefix}/?$", {"get": "list", "post": "create"}, "{basename}-list", False, {}),
        Route(
            r"^{prefix}/{lookup}/?$",
            {"get": "retrieve", "patch": "partial_update", "delete": "destroy"},
            "{basename}-detail",
            True,
            {},
        ),
        DynamicRoute(r"^{prefix}/{lookup}{url_path}/?$", "{basename}-{url_name}", True, {}),
    ]

    def get_lookup_regex(self, viewset: Any, lookup_prefix: str = "") -> str:
        return r"(?P<id>[^/:]+)"
