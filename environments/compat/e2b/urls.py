from django.urls import re_path

from environments.compat.e2b.control import Unknown
from environments.compat.e2b.inside import Inside
from environments.compat.e2b.sandboxes import Sandboxes
from environments.compat.e2b.snapshots import Snapshots

SANDBOX = r"sandboxes/(?P<id>[^/]+)"

urlpatterns = [
    re_path(r"^v2/sandboxes$", Sandboxes.as_view({"get": "list", "post": "create"})),
    re_path(rf"^{SANDBOX}$", Sandboxes.as_view({"get": "retrieve", "delete": "destroy"})),
    re_path(rf"^v2/{SANDBOX}/connect$", Sandboxes.as_view({"post": "connect"})),
    re_path(rf"^{SANDBOX}/timeout$", Sandboxes.as_view({"post": "set_timeout"})),
    re_path(rf"^{SANDBOX}/pause$", Sandboxes.as_view({"post": "pause"})),
    re_path(rf"^{SANDBOX}/snapshots$", Sandboxes.as_view({"post": "snapshot"})),
    re_path(r"^snapshots$", Snapshots.as_view({"get": "list"})),
    re_path(r"^templates/(?P<id>[^/]+)$", Snapshots.as_view({"delete": "destroy"})),
    re_path(r"^sandbox/health$", Inside.as_view({"get": "health"})),
    re_path(r"^sandbox/files$", Inside.as_view({"get": "download", "post": "upload"})),
    re_path(r"^sandbox/(?P<procedure>\w+\.\w+/\w+)$", Inside.as_view({"post": "call"})),
    re_path(r"^", Unknown.as_view({"get": "http_method_not_allowed"})),
]
