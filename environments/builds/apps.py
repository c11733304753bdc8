from django.apps import AppConfig


class BuildsConfig(AppConfig):
    name = "environments.builds"

    def ready(self) -> None:
        from environments.builds import receivers  # noqa: F401
        from environments.builds.kind import Builds

        Builds().register()
