import os

from django.core.asgi import get_asgi_application

from kimo.core.api.deferred import cut_failed_streams
from kimo.core.api.limits import limit_bodies

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")

application = cut_failed_streams(limit_bodies(get_asgi_application()))  # type: ignore[arg-type]
