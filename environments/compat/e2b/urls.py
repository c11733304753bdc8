from django.urls import re_path

from environments.compat.e2b import volumes
from environments.compat.e2b.control import no_such_call
from environments.compat.e2b.envd import EnvdViewSet, TransferViewSet
from environments.compat.e2b.interpreter import ContextCallViewSet, InterpreterViewSet
from environments.compat.e2b.sandboxes import SandboxViewSet
from environments.compat.e2b.snapshots import SandboxSnapshotViewSet
from environments.compat.e2b.templates import urls as template_urls

SANDBOX = r"sandboxes/(?P<id>[^/]+)"

urlpatterns = [
    re_path(r"^v2/sandboxes$", SandboxViewSet.as_view({"get": "list", "post": "create"})),
    re_path(r"^sandboxes$", SandboxViewSet.as_view({"post": "create_v1"})),
    re_path(r"^sandboxes/metrics$", no_such_call),
    re_path(rf"^{SANDBOX}$", SandboxViewSet.as_view({"get": "retrieve", "delete": "destroy"})),
    re_path(rf"^v2/{SANDBOX}/connect$", SandboxViewSet.as_view({"post": "connect"})),
    re_path(rf"^{SANDBOX}/connect$", SandboxViewSet.as_view({"post": "connect"})),
    re_path(rf"^{SANDBOX}/resume$", SandboxViewSet.as_view({"post": "resume"})),
    re_path(rf"^{SANDBOX}/fork$", SandboxViewSet.as_view({"post": "fork"})),
    re_path(rf"^{SANDBOX}/metrics$", SandboxViewSet.as_view({"get": "metrics"})),
    re_path(rf"^{SANDBOX}/paused-retention$", SandboxViewSet.as_view({"put": "set_retention"})),
    re_path(rf"^{SANDBOX}/network$", SandboxViewSet.as_view({"put": "set_network"})),
    re_path(rf"^{SANDBOX}/timeout$", SandboxViewSet.as_view({"post": "set_timeout"})),
    re_path(rf"^{SANDBOX}/pause$", SandboxViewSet.as_view({"post": "pause"})),
    re_path(rf"^{SANDBOX}/snapshots$", SandboxViewSet.as_view({"post": "snapshot"})),
    re_path(r"^snapshots$", SandboxSnapshotViewSet.as_view({"get": "list"})),
    *template_urls.urlpatterns,
    re_path(r"^templates/(?P<id>[^/]+)$", SandboxSnapshotViewSet.as_view({"delete": "destroy"})),
    *volumes.urlpatterns,
    re_path(r"^sandbox/execute$", InterpreterViewSet.as_view({"post": "execute"})),
    re_path(r"^sandbox/contexts$", ContextCallViewSet.as_view({"get": "list", "post": "create"})),
    re_path(r"^sandbox/contexts/(?P<name>[^/]{1,64})$", ContextCallViewSet.as_view({"delete": "destroy"})),
    re_path(
        r"^sandbox/contexts/(?P<name>[^/]{1,64})/restart$", ContextCallViewSet.as_view({"post": "restart"})
    ),
    re_path(r"^sandbox/health$", EnvdViewSet.as_view({"get": "health"})),
    re_path(r"^sandbox/files$", TransferViewSet.as_view({"get": "download", "post": "upload"})),
    re_path(r"^sandbox/(?P<procedure>\w+\.\w+/\w+)$", EnvdViewSet.as_view({"post": "call"})),
    re_path(r"^", no_such_call),
]
