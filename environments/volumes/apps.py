from django.apps import AppConfig


class VolumesConfig(AppConfig):
    name = "environments.volumes"

    def ready(self) -> None:
        from environments.volumes.kind import Volumes

        Volumes().register()
