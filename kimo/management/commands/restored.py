from typing import Any

from django.core.management import BaseCommand, CommandError

from kimo.core.errors import KimoError
from kimo.ops import restore


class Command(BaseCommand):
    help = "Run this after restoring a backup, before Kimo's processes start."
    requires_system_checks: Any = []

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--last-invoice", type=int, default=0, help="The highest number that was issued.")

    def handle(self, *, last_invoice: int, **options: Any) -> None:
        try:
            notes = restore.apply(last_invoice)
        except KimoError as error:
            raise CommandError(f"{error.message} Nothing has been changed.") from None
        self.stdout.write("\n".join([*notes, "The database has caught up. Kimo can start."]))
