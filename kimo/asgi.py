import os

from django.core.asgi import get_asgi_application

from kimo.core.api.access_log import log_requests
from kimo.core.api.body_limits import limit_bodies
from kimo.core.api.deferred import cut_failed_streams

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")

limited = limit_bodies(get_asgi_application(), uploads=("/e2b/sandbox/",))  # type: ignore[arg-type]
application = log_requests(cut_failed_streams(limited))
