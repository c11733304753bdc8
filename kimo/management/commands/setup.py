import json
import secrets
from typing import Any

import psycopg
from django.conf import settings
from django.contrib.auth.models import Group, Permission, User
from django.core.management import BaseCommand, CommandError, call_command
from django.db import connection, transaction
from django.db.models import Q

from billing import prices
from billing.lifecycle import open_books
from environments.catalog import lifecycle as catalog
from environments.catalog.serializers import TemplateInput
from environments.kinds.workspaces import lifecycle as environments
from environments.kinds.workspaces.models import LIVE, Environment
from kimo import config
from kimo.core.models import Installation, installation_label
from projects import lifecycle as projects
from projects.models import ApiKey, Organization

ACTOR = "setup"
ADMIN = "admin"
DEMO = "demo"
DEMO_TTL_S = 60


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
            prices.add_examples()
            _make_billing_group()
            for organization in Organization.objects.filter(invoices=None):
                open_books(organization.pk)
            if not Organization.objects.exists():
                organization = projects.create_organization("Kimo", actor=ACTOR)
                facts |= _let_in(organization, can_tell=not no_secrets)
                if not no_demos:
                    _add_demos(organization)
            for organization in Organization.objects.exclude(templates__name=catalog.BASE):
                catalog.add_base(organization.pk)
        first = Organization.objects.earliest("created_at")
        if demo := Environment.objects.filter(LIVE, organization=first, name=DEMO).first():
            facts["Demo"] = demo.url
        self.stdout.write(json.dumps(facts) if as_json else "\n".join(map(": ".join, facts.items())))


def _make_billing_group() -> None:
    group, is_new = Group.objects.get_or_create(name="Billing staff")
    if is_new:
        rights = Q(content_type__app_label__in=["billing", "payments"]) | Q(codename="view_organization")
        group.permissions.set(Permission.objects.filter(rights))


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


def _add_demos(organization: Organization) -> None:
    catalog.register(
        organization,
        DEMO,
        actor=ACTOR,
        command=["python3", "app.py"],
        files={"app.py": (settings.ASSETS / "examples/notes/app.py").read_text()},
        ports=[{"name": "web", "port": 8000}],
    )
    for challenge in sorted((settings.ASSETS / "examples/challenges").iterdir()):
        definition = json.loads((challenge / "template.json").read_text())
        checked = TemplateInput(data={**definition, "files": {"app.py": (challenge / "app.py").read_text()}})
        checked.is_valid(raise_exception=True)
        catalog.register(organization, actor=ACTOR, **checked.validated_data)
    ttls: dict[str, Any] = {"agent_ttl_s": DEMO_TTL_S, "app_ttl_s": DEMO_TTL_S}
    environments.create(organization.projects.get(), DEMO, name=DEMO, public=True, actor=ACTOR, **ttls)
