from django.contrib import admin
from django.urls import include, path, re_path
from django.views.generic import RedirectView
from drf_spectacular.views import SpectacularJSONAPIView, SpectacularSwaggerView

from environments.catalog.api import Templates
from environments.control.api import Pods
from environments.control.console import pods_page
from environments.workspaces.api import Environments
from kimo import health
from kimo.core.api.errors import no_such_route
from kimo.core.api.routing import Router
from projects import api as tenants

router = Router()
router.register("organizations", tenants.Organizations, "organization")
router.register("members", tenants.Members, "member")
router.register("keys", tenants.Keys, "key")
router.register("projects", tenants.Projects, "project")
router.register("templates", Templates, "template")
router.register("environments", Environments, "environment")
router.register("pods", Pods, "pod")

api = [
    *router.urls,
    re_path(r"^me/?$", tenants.Me.as_view({"get": "retrieve"}, basename="me")),
    re_path(r"^schema/?$", SpectacularJSONAPIView.as_view(), name="schema"),
    re_path(r"^docs/?$", SpectacularSwaggerView.as_view(), name="api-docs"),
]

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("admin/pods/", admin.site.admin_view(pods_page), name="pods"),
    path("admin/", admin.site.urls),
    path("api/v1/", include(api)),
    re_path(r"^api/", no_such_route),
    re_path(r"^healthz/?$", health.alive),
    re_path(r"^readyz/?$", health.ready),
]
