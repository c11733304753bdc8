"""Helpers that use the console through Django's test client."""

from django.contrib.auth.models import User
from django.test import Client

from kimo.console.links import changelist_url, detail_url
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
    """Open the dialog of an action on `instance`, change these fields, submit it, and return the response."""
    url = action_url(instance, action)
    return client.post(url, read_form(client.get(url, headers=HTMX_HEADERS)) | fields, headers=HTMX_HEADERS)


def post_bulk_action(client, model, action, *ids, confirmed=True):
    """Run an action on the selected rows of a list, or only ask for its dialog, and return the response."""
    fields = {"selected": ids} | ({"confirmed": "yes"} if confirmed else {})
    return client.post(f"{changelist_url(model)}bulk/{action}/", fields, headers=HTMX_HEADERS)


def action_url(instance, action):
    return detail_url(instance).replace("/change/", f"/{action}/")


def read_form(response):
    """Return what a browser would send for the response's form if the user changed nothing."""
    context = response.context or {}
    if "form" not in context:
        return {}
    fields = {"submission": context["token"]}
    for field in context["form"]:
        if (value := field.value()) not in (None, False):
            fields[field.name] = fields[field.html_initial_name] = value
    return fields


def messages_of(client):
    """Return the messages that the client's next page shows."""
    return [str(each) for each in client.get("/admin/").context["messages"]]
