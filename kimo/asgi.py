import os

from django.core.asgi import get_asgi_application

from kimo.core.api.access_log import log_requests
from kimo.core.api.admission import RequestQueue
from kimo.core.api.body_limits import limit_bodies
from kimo.core.api.deferred import abort_failed_streams
from kimo.core.api.request_threads import use_request_threads

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")

handler = RequestQueue(use_request_threads(get_asgi_application()))  # type: ignore[arg-type]

from environments.compat.e2b import hosts  # noqa: E402 (It needs the apps, which are loaded above.)

limited = limit_bodies(
    handler, uploads=(f"{hosts.SANDBOX_PATH}/",), json_puts=(f"{hosts.API_PATH}/sandboxes/",)
)
application = log_requests(abort_failed_streams(hosts.route_by_host(limited)))
