from django.apps import AppConfig


class RunsConfig(AppConfig):
    name = "environments.runs"

    def ready(self) -> None:
        from environments.control.kinds import registry
        from environments.runs import receivers  # noqa: F401
        from environments.runs.kind import Runs
        from environments.runs.models import Run

        registry[Run.kind] = Runs()
