import json
import secrets
from typing import Any

import psycopg
from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandError, call_command
from django.db import connection, transaction

from kimo import config
from kimo.core.models import Installation, installation_label
from kimo.ops import hooks
from projects import lifecycle as projects
from projects.models import ApiKey, Organization

ADMIN = "admin"


class Command(BaseCommand):
    help = "Migrate the database. The first time, also make a login, an API key and the demos."
    requires_system_checks: Any = []

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--json", action="store_true", dest="as_json")
        parser.add_argument(
            "--no-secrets",
            action="store_true",
            help="Neither make up nor print a password or a key, as when the output goes to a log.",
        )
        parser.add_argument("--no-demos", action="store_true")

    def handle(self, *, as_json: bool, no_secrets: bool, no_demos: bool, **options: Any) -> None:
        try:
            # Not through the pool, which would hide the cause behind a time-out.
            psycopg.connect(**connection.get_connection_params()).close()
        except psycopg.Error as error:
            raise CommandError(f"PostgreSQL cannot be reached. {error}") from None
        call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        installation_label()
        facts = {"Console": f"{settings.PUBLIC_URL.geturl()}/admin/"}
        with transaction.atomic():
            Installation.objects.select_for_update().get()  # Two first starts take turns.
            demo_organization = None
            if not Organization.objects.exists():
                organization = projects.create_organization("Kimo", actor="setup")
                facts |= _let_in(organization, can_tell=not no_secrets)
                demo_organization = None if no_demos else organization
            for set_up in hooks.find("set_up"):
                facts |= set_up(demo_organization) or {}
        self.stdout.write(json.dumps(facts) if as_json else "\n".join(map(": ".join, facts.items())))


def _let_in(organization: Organization, *, can_tell: bool) -> dict[str, str]:
    """A secret that could not be told is made only if the operator has chosen it."""
    password = config.text("KIMO_ADMIN_PASSWORD") or (secrets.token_urlsafe(12) if can_tell else None)
    if not User.objects.filter(username=ADMIN).exists():
        User.objects.create_superuser(ADMIN, config.text("KIMO_ADMIN_EMAIL"), password=password)
    else:
        password = "(as it was)"
    organization.members.create(user=User.objects.get(username=ADMIN), role="owner")
    if not (can_tell or config.first_key()):
        return {}
    key = projects.create_key(ApiKey(name="first", organization=organization, staff=True), config.first_key())
    return {"Login": f"{ADMIN} / {password}", "API key": key} if can_tell else {}
