from django.apps import AppConfig


class WorkspacesConfig(AppConfig):
    name = "environments.workspaces"

    def ready(self) -> None:
        from environments.workspaces import kind, receivers  # noqa: F401

        kind.Environments().register()
