"""Gives each webhook the member who created it, and disables those whose member has been removed since."""

from typing import Any

from django.conf import settings
from django.db import migrations
from django.utils import timezone


def find_members(apps: Any, schema_editor: Any) -> None:
    changes, members = apps.get_model("core", "Change").objects, apps.get_model("projects", "Member").objects
    users, keys = (
        apps.get_model(settings.AUTH_USER_MODEL).objects,
        apps.get_model("projects", "ApiKey").objects,
    )
    for webhook in apps.get_model("webhooks", "Webhook").objects.exclude(state="deleted"):
        created = changes.filter(subject=webhook.pk, source=None).first()
        kind, _, name = (created.actor if created else "").partition(":")
        if kind == "key":
            name = keys.filter(pk=name).values_list("member__user__username", flat=True).first()
        if not (user := users.filter(username=name, is_staff=False).first()):
            continue
        webhook.user = user
        is_member = (
            user.is_active and members.filter(user=user, organization=webhook.organization_id).exists()
        )
        if webhook.state == "enabled" and not is_member:
            webhook.state, webhook.changed_at = "disabled", timezone.now()
            webhook.reason = f"{user.username}, who chose its URL, has lost access"
            changes.create(
                kind=created.kind,
                subject=webhook.pk,
                source="enabled",
                target="disabled",
                at=webhook.changed_at,
                reason=webhook.reason,
                actor="upgrade",
            )
        webhook.save()


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0002_plainer_names"),
        ("projects", "0002_people_and_quotas"),
        ("webhooks", "0004_audit_and_member"),
    ]
    operations = [migrations.RunPython(find_members, migrations.RunPython.noop)]
