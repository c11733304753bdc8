from typing import Any

from allauth.mfa.models import Authenticator
from django.contrib.auth.models import User
from django.core.management.base import BaseCommand, CommandError

from projects.models import find_user_by_email


class Command(BaseCommand):
    help = "Remove the second factor of someone who has lost both their device and their recovery codes."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("user", help="Their username or email address.")

    def handle(self, *, user: str, **options: Any) -> None:
        account = User.objects.filter(username=user).first() or find_user_by_email(user)
        if not (account and Authenticator.objects.filter(user=account).delete()[0]):
            raise CommandError(f"There is no user {user} with a second factor.")
        self.stdout.write(f"{account} can now log in with a password alone.")
