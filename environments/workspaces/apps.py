from django.apps import AppConfig


class WorkspacesConfig(AppConfig):
    name = "environments.workspaces"

    def ready(self) -> None:
        from environments.pools.kind import register
        from environments.pools.recipes import Recipe
        from environments.workspaces import receivers, reconciler  # noqa: F401
        from environments.workspaces.kind import Environments
        from environments.workspaces.models import Environment

        register(Environments(), Recipe(Environment, reconciler.spare_spec, has_lasting_workspace=True))
