from django.apps import AppConfig
from django.contrib.admin.apps import SimpleAdminConfig


class KimoConfig(AppConfig):
    name = "kimo"
    default = True

    def ready(self) -> None:
        from kimo import celery  # noqa: F401 (every process that queues a task needs the app)


class ConsoleConfig(SimpleAdminConfig):
    """Installs the admin site without autodiscovery. kimo.urls does that, so that no worker loads pages."""

    default_site = "kimo.console.site.ConsoleSite"
