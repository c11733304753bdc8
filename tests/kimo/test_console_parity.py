"""Whatever the API can write, the console can: for the same roles, with the same fields and functions.

A route's counterpart is the button with its action's name on its model's admin, or for `create` the admin's
creation form. A new route fails here until it has one, or is listed below with a reason.
"""

import inspect
import json
import re
from typing import NamedTuple

import pytest
from django.apps import apps
from django.contrib import admin
from django.db import transaction
from django.test import Client
from drf_spectacular.generators import EndpointEnumerator, SchemaGenerator

from environments.runs.api.exec_targets import ExecViewSet
from projects.admin.tenancies import LimitsForm
from projects.models import ApiKey
from tests.support.console import HTMX_HEADERS, action_url, logged_in_client
from tests.support.people import add_person, console_of

NOT_IN_THE_CONSOLE = {
    "Environments.ensure": "A proxy calls it for each request.",
    "Environments.failure": "A proxy calls it when its upstream fails.",
    "Meters.report": "A node's meter calls it.",
    "Meters.report_resources": "A node's meter calls it.",
    "StripeEvents.receive": "Stripe calls it.",
    "Runs.put_stdin": "It streams from a program. A person types into a terminal.",
    "*.delete_context": "Restarting it frees the same memory.",
    "*.signal_terminal": "A person presses Ctrl+C, or ends the terminal.",
}
FIELDS_NOT_IN_THE_CONSOLE = {
    "*.organization": "The page or the list of organizations says which.",
    "*.login.port": "Open leads to the first port, from which the gateway logs in to the others.",
    "*.run.keep_stdin_open": "It is for Runs.put_stdin.",
    "*.keep_alive.kind": "The button restarts both timers.",
    "Cards.save.return_url": "Stripe leads back to the page.",
    "Charges.create.invoice": "The button is on the invoice's page.",
    "Flags.check.project": "The button is on the project's page.",
    "RunPruning.prune.project": "The button is on the project's page.",
    "Sessions.create.restart_of": 'It is "Start again" on the page of the ended session.',
    "Webhooks.partial_update.enabled": "Enable and Disable are buttons.",
    "Projects.create.template": "It is short for making an environment afterwards.",
}
# Two fields that say the same thing. The console offers one of each pair.
SYNONYMS = {"ttl": "expires_at", "expires_at": "ttl"}

# The counterparts that do not have their action's name, or are on another model's page.
COUNTERPARTS = {
    "*.destroy": "remove",
    "*.partial_update": "edit",
    "*.login": "open",
    "*.run": "run run_code",
    "*.snapshot_by_path": "snapshot",
    "ApiKeys.destroy": "revoke",
    "Me.revoke": "projects.ApiKey revoke",
    "Cards.save": "projects.Organization save_card",
    "Cards.destroy": "projects.Organization remove_card",
    "Charges.create": "billing.Invoice charge",
    "Credits.create": "projects.Organization give_credit",
    "Flags.check": "projects.Project check_flag",
    "RunPruning.prune": "projects.Project prune_runs",
    "Environments.partial_update": "edit share set_owner",
    "Members.partial_update": "change_role",
    "Organizations.partial_update": "edit set_cap set_quota",
    "Projects.partial_update": "edit set_limits",
    "Prices.destroy": "withdraw",
    "Runs.destroy": "cancel",
    "Sessions.destroy": "stop",
}
# These are pages with a script, and not forms. tests/stories/test_console_roles.py uses each of them.
SCRIPTED = {
    **dict.fromkeys(["*.put_file", "*.delete_file"], "files"),
    **dict.fromkeys([f"*.{verb}_terminal" for verb in ("open", "write", "resize", "delete")], "terminal"),
    "Contexts.upload": "catalog.Template add_upload",
}


CHECKS = {"require_stripe", "find_missed"}
"""The lifecycle functions that change nothing."""


class WriteRoute(NamedTuple):
    method: str
    path: str
    view: type
    action: str

    def __str__(self):
        return f"{self.view.__name__}.{self.action}"

    def find_in(self, table):
        return table.get(str(self)) or table.get(f"*.{self.action}")

    @property
    def counterpart(self):
        """The model admin, and the names of the buttons or pages that do this route's job."""
        names = (self.find_in(COUNTERPARTS) or self.find_in(SCRIPTED) or self.action).split()
        model = apps.get_model(names.pop(0)) if "." in names[0] else self.view.queryset.model
        return admin.site.get_model_admin(model), names


def write_routes():
    endpoints = EndpointEnumerator().get_api_endpoints()
    return [
        WriteRoute(method, path, view.cls, view.actions[method.lower()])
        for path, _, method, view in endpoints
        if method != "GET" and path.startswith("/api/v1/")
    ]


def form_routes():
    return [
        each for each in write_routes() if not (each.find_in(NOT_IN_THE_CONSOLE) or each.find_in(SCRIPTED))
    ]


def form_classes(pages, names):
    if names == ["create"]:
        return [pages.create_form, *(form for _, form in pages.other_create_forms.values())]
    return [getattr(pages, name).action.form for name in names]


def lifecycle_calls(function):
    """Return the names of the lifecycle functions that a view, a button or a form's method calls."""
    operation = inspect.getclosurevars(function).nonlocals.get("operation")
    if operation:
        return {operation.__name__}
    return set(re.findall(r"\b(?:lifecycle|deletion)\.([a-z_]+)", inspect.getsource(function)))


def test_each_write_route_has_a_counterpart_that_a_page_offers():
    for route in write_routes():
        if route.find_in(NOT_IN_THE_CONSOLE):
            continue
        pages, names = route.counterpart
        if route.find_in(SCRIPTED):
            assert {f"{pages.opts.db_table}_{name}" for name in names} <= {each.name for each in pages.urls}
        elif names == ["create"]:
            assert pages.create_form, f"{route} has no creation form"
        else:
            assert set(names) <= {*pages.buttons, *pages.more_buttons}, f"{route} has no button"


def test_no_exception_is_listed_for_a_route_that_is_gone():
    known = {name for route in write_routes() for name in (str(route), f"*.{route.action}")}
    assert {*NOT_IN_THE_CONSOLE, *COUNTERPARTS, *SCRIPTED} <= known
    assert {name.rpartition(".")[0] for name in FIELDS_NOT_IN_THE_CONSOLE} <= known | {"*"}


def test_the_console_calls_the_lifecycle_functions_that_the_api_calls():
    compared = 0
    for route in form_routes():
        pages, names = route.counterpart
        in_api = lifecycle_calls(inspect.unwrap(getattr(route.view, route.action))) - CHECKS
        if names == ["create"]:
            functions = [
                pages.create_form.create,
                inspect.getmodule(pages.create_form).__dict__.get("register"),
            ]
        else:
            functions = [getattr(pages, name).perform for name in names]
        in_console = {name for function in filter(None, functions) for name in lifecycle_calls(function)}
        assert in_api <= in_console, route
        compared += bool(in_api)
    assert compared > 65


def test_each_field_of_a_request_is_in_a_form():
    schema = SchemaGenerator().get_schema(public=True)

    def request_fields(route):
        operation = schema["paths"].get(route.path, {}).get(route.method.lower(), {})
        body = operation.get("requestBody", {}).get("content", {}).get("application/json")
        name = body and body["schema"]["$ref"].rpartition("/")[2]
        return set(schema["components"]["schemas"][name].get("properties", ())) if body else set()

    missing, compared = set(), 0
    for route in form_routes():
        pages, names = route.counterpart
        forms = form_classes(pages, names)
        if route.action == "create":  # What a creation form leaves out can be set afterwards.
            edits = (
                each for each in form_routes() if each.view is route.view and each.action == "partial_update"
            )
            forms += [form for each in edits for form in form_classes(*each.counterpart)]
        offered = {name for form in forms for name in form.base_fields}
        offered |= {"quota" for form in forms if issubclass(form, LimitsForm)}
        if "definition" in offered:
            continue  # YAML has every field.
        for field in request_fields(route):
            compared += 1
            excuses = {f"*.{field}", f"*.{route.action}.{field}", f"{route}.{field}"}
            if not ({field, SYNONYMS.get(field)} & offered or excuses & FIELDS_NOT_IN_THE_CONSOLE.keys()):
                missing.add(f"{route}.{field}")
    assert sorted(missing) == []
    assert compared > 150


@pytest.mark.slow
@pytest.mark.parametrize("role", ["user", "limited member", "member", "owner", "staff"])
def test_a_person_may_do_in_the_console_what_their_key_may(samples, api, staff, organization, role):
    if role == "staff":
        key, console = staff, logged_in_client(is_staff=True, is_superuser=True)
    else:
        projects = [samples[apps.get_model("projects.Project")].pk] if role == "limited member" else None
        key = add_person(api, "ann", role.split()[-1], projects=projects)
        console = console_of(key)
    environment = samples[apps.get_model("workspaces.Environment")]
    if role == "user":
        api.patch(f"environments/{environment.pk}", json={"owner": key.email}).raise_for_status()

    def is_allowed_by_api(route, sample):
        """Send a body that is not valid, which is refused only after the caller's rights are checked."""
        path = route.path.replace("{id}", str(sample.pk))
        body = {"name": "x"} if route.action == "partial_update" else {"nonsense": 1}
        with transaction.atomic():
            headers = {"Authorization": f"Bearer {key.key}"}
            status = (
                Client()
                .generic(route.method, path, json.dumps(body), "application/json", headers=headers)
                .status_code
            )
            transaction.set_rollback(True)
        return status not in (403, 404)

    differences = set()
    for route in form_routes():
        pages, (name, *_) = route.counterpart
        sample = samples[pages.model]
        if str(route) == "Me.revoke":
            if role == "staff":
                continue  # This staff key is no person's.
            sample = ApiKey.objects.get(pk=key.read("me")["key"])
        url = pages.url("add", organization=organization.pk) if name == "create" else action_url(sample, name)
        if is_allowed_by_api(route, sample) != (console.get(url, headers=HTMX_HEADERS).status_code == 200):
            differences.add(str(route))
    for route in (each for each in write_routes() if each.action == "open_terminal"):
        pages, _ = route.counterpart
        assert issubclass(route.view, ExecViewSet)
        sample = samples[pages.model]
        if is_allowed_by_api(route, sample) != (
            console.get(pages.url("files", sample.pk)).status_code == 200
        ):
            differences.add(str(route))
    assert sorted(differences) == []
