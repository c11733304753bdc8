from django.apps import AppConfig


class ChallengesConfig(AppConfig):
    name = "environments.challenges"

    def ready(self) -> None:
        from environments.challenges import kind, receivers  # noqa: F401

        kind.Instances().register()
