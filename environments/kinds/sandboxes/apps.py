from django.apps import AppConfig


class SandboxesConfig(AppConfig):
    name = "environments.kinds.sandboxes"

    def ready(self) -> None:
        from environments.controller.kinds import registry
        from environments.kinds.sandboxes import kind, measuring, receivers  # noqa: F401

        kind.Sessions().register()
        registry[measuring.KIND] = measuring.Measurers()
