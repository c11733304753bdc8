from django.apps import AppConfig


class SandboxesConfig(AppConfig):
    name = "environments.sandboxes"

    def ready(self) -> None:
        from environments.sandboxes import kind, receivers  # noqa: F401

        kind.Sessions().register()
