from typing import Any

from django.core.management import BaseCommand, CommandError

from projects.lifecycle import create_key
from projects.models import ApiKey, Organization


class Command(BaseCommand):
    help = "Make a staff API key in the first organization, and print its secret."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("name", nargs="?", default="staff")

    def handle(self, *, name: str, **options: Any) -> None:
        organization = Organization.objects.filter(delete_at=None).order_by("created_at").first()
        if organization is None:
            raise CommandError("There is no organization yet. Run `kimo manage setup` first.")
        self.stdout.write(create_key(ApiKey(name=name[:100], organization=organization, staff=True)))
