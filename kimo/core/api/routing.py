from typing import Any

from rest_framework.routers import DynamicRoute, Route, SimpleRouter

DETAIL_ACTIONS = {"get": "retrieve", "patch": "partial_update", "delete": "destroy"}


class Router(SimpleRouter):
    """Routes actions as `/things/{id}:verb` and reads as `/things/{id}/noun`. A final slash is optional."""

    routes = [
        Route(r"^{prefix}/?$", {"get": "list", "post": "create"}, "{basename}-list", False, {}),
        Route(r"^{prefix}/{lookup}/?$", DETAIL_ACTIONS, "{basename}-detail", True, {}),
        DynamicRoute(r"^{prefix}/{lookup}{url_path}/?$", "{basename}-{url_name}", True, {}),
    ]

    def get_lookup_regex(self, viewset: Any, lookup_prefix: str = "") -> str:
        return r"(?P<id>[^/:]+)"
