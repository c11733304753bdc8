import os

from django.core.asgi import get_asgi_application

from kimo.core.api.limits import limit_bodies

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")

application = limit_bodies(get_asgi_application())  # type: ignore[arg-type]
