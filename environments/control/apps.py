from django.apps import AppConfig


class ControlConfig(AppConfig):
    name = "environments.control"

    def ready(self) -> None:
        from environments.control import starts  # noqa: F401 (it has a receiver)
        from environments.control.guests import Kits
        from environments.control.kinds import registry
        from environments.guest import kit

        registry[kit.KIND] = Kits()
