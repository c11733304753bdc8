from django.apps import AppConfig


class SandboxesConfig(AppConfig):
    name = "environments.sandboxes"

    def ready(self) -> None:
        from environments.control.kinds import registry
        from environments.sandboxes import kind, measuring, receivers  # noqa: F401

        kind.Sessions().register()
        registry[measuring.KIND] = measuring.Measurers()
