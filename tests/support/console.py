"""Helpers that use the console through Django's test client."""

from django.contrib.auth.models import User
from django.test import Client

from kimo.console.links import detail_url
from kimo.core.db.ids import random_label

HTMX_HEADERS = {"HX-Request": "true"}


def logged_in_client(organization=None, role="member", **user):
    """Create a user, as a member of `organization` if one is given, and return a logged-in client."""
    client = Client()
    client.user = User.objects.create_user(f"{random_label(6)}@example.com", **user)
    if organization:
        organization.members.create(user=client.user, role=role)
    client.force_login(client.user)
    return client


def post_action(client, instance, action, **fields):
    """Submit the dialog of a console action on `instance`, and return the response."""
    return client.post(detail_url(instance).replace("/change/", f"/{action}/"), fields, headers=HTMX_HEADERS)
