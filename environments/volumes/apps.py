from django.apps import AppConfig


class VolumesConfig(AppConfig):
    name = "environments.volumes"

    def ready(self) -> None:
        from environments.control.kinds import registry
        from environments.volumes.kind import Volumes
        from environments.volumes.models import Volume

        registry[Volume.kind] = Volumes()
