from django.apps import AppConfig


class ChallengesConfig(AppConfig):
    name = "environments.challenges"

    def ready(self) -> None:
        from environments.challenges import flags, pods, receivers  # noqa: F401
        from environments.challenges.kind import Instances
        from environments.challenges.models import Instance
        from environments.pools.kind import register
        from environments.pools.recipes import Recipe

        register(Instances(), Recipe(Instance, pods.challenge_spec, flags.new_secrets, is_deployed=True))
