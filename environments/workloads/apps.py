from django.apps import AppConfig


class WorkloadsConfig(AppConfig):
    name = "environments.workloads"
    label = "control"  # The name of its tables and migrations.

    def ready(self) -> None:
        from environments.controller.guests import Kits
        from environments.controller.kinds import registry
        from environments.guest import kit
        from environments.workloads import start_times  # noqa: F401 (it has a receiver)

        registry[kit.KIND] = Kits()
