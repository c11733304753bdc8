from typing import Any

from django.conf import settings
from django.core.management import BaseCommand


class Command(BaseCommand):
    help = "Print the token with which the nodes' meters report."
    requires_system_checks: Any = []

    def handle(self, **options: Any) -> None:
        self.stdout.write(settings.METER_TOKEN)
