from django.apps import AppConfig


class ChallengesConfig(AppConfig):
    name = "environments.kinds.challenges"

    def ready(self) -> None:
        from environments.kinds.challenges import kind, receivers  # noqa: F401

        kind.Instances().register()
