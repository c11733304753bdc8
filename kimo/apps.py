from django.apps import AppConfig


class KimoConfig(AppConfig):
    name = "kimo"

    def ready(self) -> None:
        from kimo import celery  # noqa: F401 (every process that queues a task needs the app)
