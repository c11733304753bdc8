import json
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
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
MIGRATION_LOCK = int.from_bytes(b"kimo-mig")
RETRY_S = 1
MAX_WAIT_S = 300


class Command(BaseCommand):
    help = "Migrate the database. The first time, also make a login, an API key and the demos."
    requires_system_checks: Any = []

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--json", action="store_true", dest="as_json")
        parser.add_argument(
            "--no-secrets",
            action="store_true",
            help="Neither generate nor print a password or a key, as when the output goes to a log.",
        )
        parser.add_argument("--no-demos", action="store_true")
        parser.add_argument("--wait", action="store_true", help="Wait up to five minutes for PostgreSQL.")

    def handle(self, *, as_json: bool, no_secrets: bool, no_demos: bool, wait: bool, **options: Any) -> None:
        with _migration_lock(MAX_WAIT_S if wait else 0):
            call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        installation_label()
        summary = {"Console": f"{settings.PUBLIC_URL.geturl()}/admin/"}
        with transaction.atomic():
            Installation.objects.select_for_update().get()  # Serializes concurrent first starts.
            demo_organization = None
            if not Organization.objects.exists():
                organization = projects.create_organization("Kimo", actor="setup")
                summary |= _create_admin(organization, show_secrets=not no_secrets)
                demo_organization = None if no_demos else organization
            for set_up in hooks.find("set_up"):
                summary |= set_up(demo_organization) or {}
        self.stdout.write(json.dumps(summary) if as_json else "\n".join(map(": ".join, summary.items())))


def _connect(wait_s: float) -> psycopg.Connection:
    """Return a new connection, trying for `wait_s` seconds. The pool would hide why an attempt fails."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            return psycopg.connect(**connection.get_connection_params())
        except psycopg.Error as error:
            if time.monotonic() >= deadline:
                raise CommandError(f"PostgreSQL cannot be reached. {error}") from None
        time.sleep(RETRY_S)


@contextmanager
def _migration_lock(wait_s: float) -> Iterator[None]:
    """Run the block while no other process migrates the database.

    The lock belongs to a transaction, so that it works through PgBouncer. It is polled, because an index
    that is built concurrently waits for every running statement, and so would wait for one that blocks.
    """
    holder = _connect(wait_s)
    try:
        while holder.execute("SELECT pg_try_advisory_xact_lock(%s)", [MIGRATION_LOCK]).fetchone() != (True,):
            holder.rollback()
            time.sleep(RETRY_S)
        yield
    finally:
        holder.close()


def _create_admin(organization: Organization, *, show_secrets: bool) -> dict[str, str]:
    """Create the admin user as the organization's owner, and a staff key. Returns the lines to print.

    Without `show_secrets`, no secret is generated: only a password or key that the operator has set is used.
    """
    password = config.text("KIMO_ADMIN_PASSWORD") or (secrets.token_urlsafe(12) if show_secrets else None)
    if not User.objects.filter(username=ADMIN).exists():
        User.objects.create_superuser(ADMIN, config.text("KIMO_ADMIN_EMAIL"), password=password)
    else:
        password = "(unchanged)"
    organization.members.create(user=User.objects.get(username=ADMIN), role="owner")
    if not (show_secrets or config.first_key()):
        return {}
    key = projects.create_key(ApiKey(name="first", organization=organization, staff=True), config.first_key())
    return {"Login": f"{ADMIN} / {password}", "API key": key} if show_secrets else {}
