from django.apps import AppConfig
from django.utils.module_loading import autodiscover_modules


class CoreConfig(AppConfig):
    name = "kimo.core"

    def ready(self) -> None:
        """Import the modules in which each app registers its receivers, controllers and quotas."""
        autodiscover_modules("receivers", "controllers", "kind", "quotas")
