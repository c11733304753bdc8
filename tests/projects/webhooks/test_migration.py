"""The migration that finds out which member has created each existing webhook."""

from importlib import import_module

from django.db import connection
from django.db.migrations.loader import MigrationLoader

from projects.models import Member
from projects.webhooks.models import Webhook
from tests.support.people import add_person, console_of


def test_the_webhooks_of_members_who_have_left_are_disabled(api):
    ann, bob = add_person(api, "ann"), add_person(api, "bob")
    (
        api.create("webhooks", url="http://127.0.0.1:9/shared"),
        ann.create("webhooks", url="http://127.0.0.1:9/ann"),
    )
    console_of(bob).post("/admin/webhooks/webhook/add/", {"url": "http://127.0.0.1:9/bob", "events": "*"})
    Webhook.objects.update(user=None), Member.objects.filter(pk=bob.member).delete()

    migration = import_module("projects.webhooks.migrations.0005_find_members")
    migration.find_members(MigrationLoader(connection).project_state().apps, None)

    assert {
        each.url[19:]: (each.user and each.user.username, each.state) for each in Webhook.objects.all()
    } == {
        "shared": (None, "enabled"),
        "ann": (ann.email, "enabled"),
        "bob": (bob.email, "disabled"),
    }
