from django.apps import AppConfig


class PaymentsConfig(AppConfig):
    name = "billing.payments"

    def ready(self) -> None:
        from billing.payments import receivers  # noqa: F401
