from django.apps import AppConfig


class RunsConfig(AppConfig):
    name = "environments.runs"

    def ready(self) -> None:
        from environments.runs import receivers  # noqa: F401
        from environments.runs.kind import Runs

        Runs().register()
