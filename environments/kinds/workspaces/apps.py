from django.apps import AppConfig


class WorkspacesConfig(AppConfig):
    name = "environments.kinds.workspaces"

    def ready(self) -> None:
        from environments.kinds.workspaces import kind, receivers  # noqa: F401

        kind.Environments().register()
