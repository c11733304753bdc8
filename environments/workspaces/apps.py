from django.apps import AppConfig


class WorkspacesConfig(AppConfig):
    name = "environments.workspaces"

    def ready(self) -> None:
        from environments.control.kinds import registry
        from environments.workspaces import receivers  # noqa: F401
        from environments.workspaces.kind import Environments
        from environments.workspaces.models import KIND

        registry[KIND] = Environments()
