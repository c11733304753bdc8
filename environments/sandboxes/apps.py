from django.apps import AppConfig


class SandboxesConfig(AppConfig):
    name = "environments.sandboxes"

    def ready(self) -> None:
        from environments.pools.kind import register
        from environments.pools.recipes import Recipe
        from environments.sandboxes import pods, receivers  # noqa: F401
        from environments.sandboxes.kind import Sessions
        from environments.sandboxes.models import Session

        register(Sessions(), Recipe(Session, pods.sandbox_spec, needs_guest=True))
