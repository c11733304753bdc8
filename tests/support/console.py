"""Helpers that use the console through Django's test client."""

from collections import defaultdict
from html.parser import HTMLParser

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


class FormReader(HTMLParser):
    """Collects what a browser would send for the fields of a page's dialog or creation form."""

    def __init__(self):
        super().__init__()
        self.values, self._open_field = defaultdict(list), None

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        name, is_box = attributes.get("name"), attributes.get("type") == "checkbox"
        if tag == "input" and name and (not is_box or "checked" in attributes):
            self.values[name].append(attributes.get("value", "on" if is_box else ""))
        elif tag in ("select", "textarea"):
            self._open_field = tag, name
        elif (
            tag == "option"
            and (field := self._open_field[1])
            and ("selected" in attributes or not self.values[field])
        ):
            self.values[field] = [attributes["value"]]

    def handle_data(self, text):
        if self._open_field and self._open_field[0] == "textarea":
            self.values[self._open_field[1]] = [text.removeprefix("\n")]

    def handle_endtag(self, tag):
        if tag in ("select", "textarea"):
            self._open_field = None


def read_form(response):
    """Return what a browser would send for the response's form if the user changed nothing."""
    (reader := FormReader()).feed(response.text)
    return {name: values[0] if len(values) == 1 else values for name, values in reader.values.items()}


def messages_of(client):
    """Return the messages that the client's next page shows."""
    return [str(each) for each in client.get("/admin/").context["messages"]]
