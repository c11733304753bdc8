from typing import Any

from django.core.management.base import BaseCommand, CommandError

from kimo.ops import hooks, resealing


class Command(BaseCommand):
    help = "Encrypt every stored secret with KIMO_SECRET_KEY, after the old key has moved to its _FALLBACKS."
    requires_system_checks: Any = []

    def handle(self, **options: Any) -> None:
        outcome = resealing.reseal_all()
        self.stdout.write(f"Secrets that had an old key and now have the present one: {outcome.resealed}.")
        for hook in hooks.find("after_reseal"):
            hook()
        self.stdout.write("Keep the old key until the workloads that ran under it have stopped or restarted.")
        if outcome.unreadable:
            raise CommandError(
                f"No key in KIMO_SECRET_KEY_FALLBACKS opens those of {', '.join(outcome.unreadable[:20])}."
            )
