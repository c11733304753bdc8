"""The console through Django's test client."""

from django.contrib.auth.models import User
from django.test import Client

from kimo.console.links import detail_url
from kimo.core.db.ids import random_label

DIALOG = {"HX-Request": "true"}


def visitor(organization=None, role="member", **user):
    """A client that is logged in."""
    client = Client()
    client.user = User.objects.create_user(f"{random_label(6)}@example.com", **user)
    if organization:
        organization.members.create(user=client.user, role=role)
    client.force_login(client.user)
    return client


def press(client, instance, action, **fields):
    return client.post(detail_url(instance).replace("/change/", f"/{action}/"), fields, headers=DIALOG)
