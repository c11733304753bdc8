from django.apps import AppConfig


class PoolsConfig(AppConfig):
    name = "environments.pools"

    def ready(self) -> None:
        from environments.pools import receivers  # noqa: F401
