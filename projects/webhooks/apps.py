from django.apps import AppConfig


class WebhooksConfig(AppConfig):
    name = "projects.webhooks"

    def ready(self) -> None:
        from projects.webhooks import receivers  # noqa: F401
