from django.contrib import admin
from django.urls import include, path, re_path
from django.views.generic import RedirectView
from drf_spectacular.views import SpectacularJSONAPIView, SpectacularSwaggerView

from billing import api as billing
from billing.payments import api as payments
from environments.catalog.api import Contexts
from environments.gateway import sign_in
from environments.gateway.visitors import SIGN_IN_PATH
from environments.nodes.api import Meters, NodeViewSet
from environments.pools.api import PooledTemplates
from environments.runs.api.runs import RunPruning, Runs
from environments.snapshots.api import Snapshots
from environments.volumes.api import VolumeViewSet
from environments.workloads import kinds
from environments.workloads.api import Pods, Resources
from kimo.core.api.errors import no_such_route
from kimo.core.api.routing import Router
from kimo.core.api.schema import CachedSchemaGenerator
from kimo.ops import health
from projects import api as tenants
from projects.sso.api import SignInRules
from projects.webhooks.api import Deliveries, Events, Webhooks

admin.autodiscover()

router = Router()
router.register("organizations", tenants.Organizations, "organization")
router.register("members", tenants.Members, "member")
router.register("sign-in-rules", SignInRules, "sign-in-rule")
router.register("keys", tenants.ApiKeys, "key")
router.register("projects", tenants.Projects, "project")
router.register("templates", PooledTemplates, "template")
router.register("runs", Runs, "run")
router.register("snapshots", Snapshots, "snapshot")
router.register("volumes", VolumeViewSet, "volume")
router.register("nodes", NodeViewSet, "node")
router.register("pods", Pods, "pod")
router.register("resources", Resources, "resource")
router.register("events", Events, "event")
router.register("webhooks", Webhooks, "webhook")
router.register("deliveries", Deliveries, "delivery")
router.register("usage", billing.UsageSums, "usage")
router.register("invoices", billing.Invoices, "invoice")
router.register("credits", billing.Credits, "credit")
router.register("prices", billing.Prices, "price")
router.register("charges", payments.Charges, "charge")

api = [
    *router.urls,
    *(path("", include(kind.urls)) for kind in kinds.registry.values() if kind.urls),
    re_path(r"^me/?$", tenants.Me.as_view({"get": "retrieve"}, basename="me")),
    re_path(r"^me:revoke/?$", tenants.Me.as_view({"post": "revoke"}, basename="me")),
    re_path(r"^runs:prune/?$", RunPruning.as_view({"post": "prune"}, basename="run")),
    re_path(r"^contexts/?$", Contexts.as_view({"put": "upload"}, basename="context")),
    re_path(r"^meter/?$", Meters.as_view({"post": "report"})),
    re_path(r"^meter/resources/?$", Meters.as_view({"post": "report_resources"})),
    re_path(r"^balance/?$", billing.Balance.as_view({"get": "retrieve"}, basename="balance")),
    re_path(r"^card/?$", payments.Cards.as_view({"get": "retrieve", "delete": "destroy"}, basename="card")),
    re_path(r"^card:save/?$", payments.Cards.as_view({"post": "save"}, basename="card")),
    re_path(r"^stripe/webhook/?$", payments.StripeEvents.as_view({"post": "receive"})),
    re_path(
        r"^schema/?$", SpectacularJSONAPIView.as_view(generator_class=CachedSchemaGenerator), name="schema"
    ),
    re_path(r"^docs/?$", SpectacularSwaggerView.as_view(), name="api-docs"),
]

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("card/<outcome>", payments.stripe_return_view, name="back-from-stripe"),
    path("admin/", admin.site.urls),
    path("accounts/", include("kimo.console.account_urls")),
    path(SIGN_IN_PATH.removeprefix("/"), admin.site.admin_view(sign_in.enter)),
    *(path("", include(kind.page_urls)) for kind in kinds.registry.values() if kind.page_urls),
    path("api/v1/", include(api)),
    re_path(r"^api/", no_such_route),
    path("ctfd/", include("environments.compat.ctfd.urls")),
    path("e2b/", include("environments.compat.e2b.urls")),
    re_path(r"^healthz/?$", health.alive),
    re_path(r"^readyz/?$", health.ready),
    re_path(r"^metrics/?$", health.metrics),
]
