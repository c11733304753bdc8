"""Permissions and tenant isolation on every route of the console."""

import re

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission, User
from django.core.exceptions import ImproperlyConfigured
from django.test import Client
from django.urls import URLResolver

from billing.console import MeteredAdmin
from billing.models import Price
from environments.kinds.workspaces.models import Environment
from environments.nodes.models import Node
from environments.runs import connections
from environments.volumes import files as volume_files
from kimo.console.links import changelist_url, detail_url
from kimo.console.model_admins import console_admins
from kimo.console.permissions import ScopedAdmin
from kimo.console.site import ConsoleSite
from kimo.core.models import Change
from projects.access import Scope
from projects.models import ApiKey, Member, Organization, Project
from tests.support.console import HTMX_HEADERS, logged_in_client, post_action, post_bulk_action
from tests.support.console_samples import MARKUP, SECRET
from tests.support.people import add_person, console_of

PUBLIC_ROUTES = {"login/", "password/", "password/<uidb64>/<token>/"}
ROUTES_WITHOUT_OBJECT = {
    "",
    "logout/",
    "password_change/",
    "password_change/done/",
    "jsi18n/",
    "pods/",
    "cli-login/",
    "spend/",
}
# What a member may open. test_console_parity.py checks what they may do there.
MEMBER_PAGES = {
    *("environment", "launchlink", "instance", "session", "template", "webhook", "volume", "project", "run"),
    *("snapshot", "delivery", "event", "pool", "invoice", "credit", "organization", "price"),
}


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    """Keep a page from waiting for a pod. No worker runs, so none would come."""
    for module in (connections, volume_files):
        monkeypatch.setattr(module, "MAX_WAIT_S", 0.01)


def routes(patterns=None, prefix=""):
    for each in admin.site.get_urls() if patterns is None else patterns:
        if isinstance(each, URLResolver):
            yield from routes(each.url_patterns, prefix + str(each.pattern))
        elif not str(each.pattern).startswith(("^", "(")):  # An app's index and the rest only redirect.
            yield prefix + str(each.pattern)


def path_for(route, samples):
    """Return the route's path, with the id of the sample object if the route takes an id."""
    ids = {changelist_url(model): sample.pk for model, sample in samples.items()}
    owner = "/admin/" + "".join(re.findall(r"^\w+/\w+/", route))
    return "/admin/" + re.sub(r"<.*?>", str(ids.get(owner)), route)


def all_rows():
    return [list(model.objects.order_by("pk").values()) for model in (*admin.site._registry, Change)]


@pytest.mark.slow
def test_no_route_serves_an_anonymous_user_or_another_organization(
    samples, organization, other_org_api, client
):
    others = Organization.objects.get(name="Second")
    outsider = logged_in_client(others, "owner")
    for app in apps.get_app_configs():
        create_permissions(app, verbosity=0)
    outsider.user.user_permissions.set(Permission.objects.all())  # Permissions count only for staff.
    before, project = all_rows(), samples[Project]
    private_text = re.compile(
        "|".join([SECRET, *(each.pk for each in samples.values() if isinstance(each.pk, str))])
    )

    assert len(list(routes())) > 150
    for route in sorted(set(routes()) - PUBLIC_ROUTES - {"logout/"}):
        path = path_for(route, samples)
        assert client.post(path).url.startswith("/admin/login/"), route
        if route.endswith("<path:object_id>/"):
            continue  # Django redirects it to …/change/.
        if "billing/price/" in route:
            outsider.post(path, {"unit_price": "1", "meter": "tier1.session_s"})  # Anyone may see prices.
            assert not re.search(SECRET, outsider.get(path).text)
        elif "<" in route:
            for method in (outsider.get, outsider.post, outsider.put, outsider.delete):
                assert method(path, {"reason": "x", "post": "yes"}).status_code in (403, 404), route
        elif "/bulk/" in route:
            chosen = {"selected": [each.pk for each in samples.values()]}
            assert SECRET not in outsider.post(path, chosen).text
            outsider.post(path, chosen | {"confirmed": "yes"})
        elif route.endswith("/archives/"):
            assert outsider.put(f"{path}?organization={organization.pk}&filename=a.zip").status_code == 403
        elif "/add/" in route:
            theirs = {"project": project.pk, "template": SECRET, "name": "n", "email": "a@example.com"}
            assert outsider.post(f"{path}?organization={organization.pk}", theirs).status_code in (403, 404)
            assert not private_text.search(outsider.get(path).text), route
        else:
            assert route in ROUTES_WITHOUT_OBJECT or route.count("/") == 2, (
                "A new kind of route needs its own check"
            )
            assert not private_text.search(outsider.get(path).text), route

    for model, sample in samples.items():
        assert outsider.get(detail_url(sample)).status_code == (200 if model is Price else 404), model
    for query in (f"organization={organization.pk}", f"project={project.pk}", "state=attention"):
        assert SECRET not in outsider.get(f"/admin/workspaces/environment/?{query}").text
    assert SECRET not in outsider.get(f"/admin/spend/?organization={organization.pk}").text
    refused = outsider.post("/admin/volumes/volume/add/", {"project": project.pk, "size_gib": 1})
    assert "Select a valid choice" in refused.text
    for path in (
        "autocomplete/?app_label=projects&model_name=apikey&field_name=project",
        "search/?s=a",
        "r/1/1/",
    ):
        assert outsider.get(f"/admin/{path}").status_code == 404
    assert all_rows() == before


@pytest.mark.slow
def test_a_person_sees_in_each_organization_what_their_key_could(samples, organization, other_org_api):
    person = logged_in_client(organization, "member")
    Member.objects.create(
        organization=Organization.objects.get(name="Second"), user=person.user, role="owner"
    )

    def visible_pages():
        pages = {model: person.get(detail_url(sample)) for model, sample in samples.items()}
        assert not any(MARKUP in page.text for page in pages.values())
        return {model._meta.model_name for model, page in pages.items() if page.status_code == 200}

    assert visible_pages() == MEMBER_PAGES
    assert "Set spend cap" not in person.get(detail_url(organization)).text
    organization.members.filter(user=person.user).update(role="owner")
    assert visible_pages() == MEMBER_PAGES | {"signinrule", "member", "apikey", "charge"}
    assert "Set spend cap" in person.get(detail_url(organization)).text
    assert person.get(detail_url(ApiKey.objects.get(staff=True))).status_code == 404
    sidebar = person.get("/admin/").text
    assert [changelist_url(model) in sidebar for model in (Member, Node, Price, User)] == [
        True,
        False,
        True,
        False,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("role", "is_limited"), [("user", False), ("member", True), ("member", False)])
def test_no_route_shows_or_changes_what_is_outside_a_members_reach(
    samples, organization, api, role, is_limited
):
    """A user and a member of another project reach no workload, and no member reaches a personal one."""
    person = console_of(add_person(api, "ann", role, projects=["default"] if is_limited else None))
    environment, project = samples[Environment], samples[Project]
    if role == "member" and not is_limited:
        api.patch(f"environments/{environment.pk}", json={"owner": f"{SECRET}@example.com"})
        hidden = {Environment: environment}
    else:
        hidden = {
            model: each for model, each in samples.items() if getattr(each, "project_id", None) == project.pk
        }
    before, hidden_ids = all_rows(), re.compile("|".join(each.pk for each in hidden.values()))

    for route in sorted(set(routes()) - PUBLIC_ROUTES - {"logout/"}):
        path = path_for(route, samples)
        if not hidden_ids.search(path):
            answer = person.get(
                path, headers=HTMX_HEADERS if route.count("/") > 3 and "/change/" not in route else {}
            )
            content = b"" if route.endswith("/logs/stream/") else b"".join(answer)  # A log has no end.
            assert not hidden_ids.search(content.decode(errors="replace")), route
        elif not route.endswith("<path:object_id>/"):
            assert person.post(path, {"reason": "x", "post": "yes"}).status_code in (403, 404), route
    for model, sample in hidden.items():
        assert person.get(detail_url(sample)).status_code in (403, 404), model
        for action in admin.site.get_model_admin(model).bulk_buttons:
            post_bulk_action(person, model, action, sample.pk)
    assert all_rows() == before

    listed = {
        model._meta.model_name for model in samples if person.get(changelist_url(model)).status_code == 200
    }
    shared = {"webhook", "delivery", "invoice", "credit"}
    if role == "user":
        assert listed == {"environment", "run", "apikey"}
    else:
        assert listed == {*MEMBER_PAGES, "apikey"} - (shared if is_limited else set())


def test_staff_see_all_and_every_list_can_be_searched_and_filtered(samples, other_org_api):
    staff = logged_in_client(is_staff=True, is_superuser=True)
    for model, sample in samples.items():
        pages = admin.site.get_model_admin(model)
        assert all([pages.search_fields, pages.list_filter]), model
        listed = staff.get(changelist_url(model)).text
        assert detail_url(sample) in listed, model
        assert MARKUP not in listed
        if model not in (User, Group):
            assert staff.post(detail_url(sample), {"_saveasnew": ""}).status_code == 403, model
        assert (
            f"No {model._meta.verbose_name} matches" in staff.get(changelist_url(model, q="'\"%nothing")).text
        )
    for model in (Node, Price, User, Group):
        assert staff.get(detail_url(samples[model])).status_code == 200
    assert all("7.00 USD" in staff.get(path).text for path in ("/admin/", "/admin/spend/"))
    environments = "/admin/workspaces/environment/"
    for odd in (
        "?sealed_secret_env__startswith=v",
        "?project__keys__digest=1",
        "?public__regex=(",
        "?q=%00&q=a",
    ):
        assert staff.get(environments + odd).status_code == 400, odd
    assert post_bulk_action(staff, Environment, "remove", "\0").status_code == 400
    assert staff.get(f"{environments}?state=x&project=y&p=99999999999999999999&o=77").status_code == 200
    assert (
        staff.get(changelist_url(Organization, created_at__gte="2030-01-01T00:00+23:00")).status_code == 400
    )

    create_permissions(apps.get_app_config("billing"), verbosity=0)
    samples[Group].permissions.set(Permission.objects.filter(content_type__app_label="billing"))
    found = [
        staff.get(changelist_url(Group, area=area)).context["cl"].result_count
        for area in ("billing", "nodes")
    ]
    assert found == [1, 0]


def test_a_user_in_two_organizations_is_shown_each_workloads_organization(
    samples, organization, other_org_api
):
    person = logged_in_client(organization)
    Organization.objects.get(name="Second").members.create(user=person.user, role="member")
    for model, sample in samples.items():
        if isinstance(admin.site.get_model_admin(model), MeteredAdmin):
            assert detail_url(organization) in person.get(detail_url(sample)).text, model
            assert "field-organization" in person.get(changelist_url(model)).text, model


def test_only_actions_that_open_a_page_run_without_confirmation():
    buttons = [button.action for pages in console_admins() for button in pages.all_buttons().values()]
    assert {action.label for action in buttons if action.is_instant} == {
        "Open",
        "Start a session",
        "Start an environment",
    }


def test_an_admin_page_that_declares_no_scope_is_for_staff_only(organization, rf):
    request = rf.get("/")
    owner = logged_in_client(organization, "owner")
    request.user, request.session = owner.user, owner.session
    unscoped = ScopedAdmin(Project, admin.site)
    assert (unscoped.has_view_permission(request), list(unscoped.get_queryset(request))) == (False, [])
    (site := ConsoleSite("other")).register(Project)
    with pytest.raises(ImproperlyConfigured, match="every organization's rows"):
        site.get_urls()


def test_staff_need_djangos_permissions(organization):
    helper, project = logged_in_client(is_staff=True), organization.projects.get()
    for path in ("pods/", "spend/", "projects/project/"):
        assert helper.get(f"/admin/{path}").status_code == 403
    assert helper.get("/admin/").status_code == 200
    create_permissions(apps.get_app_config("projects"), verbosity=0)
    helper.user.user_permissions.add(Permission.objects.get(codename="view_project"))
    assert post_action(helper, project, "disable").status_code == 403
    helper.user.user_permissions.add(Permission.objects.get(codename="change_project"))
    post_action(helper, project, "disable")
    assert not Project.objects.get().enabled


def test_state_is_not_changed_by_a_get_a_cross_site_post_or_the_change_form(organization):
    lax, strict = logged_in_client(is_staff=True, is_superuser=True), Client(enforce_csrf_checks=True)
    strict.force_login(lax.user)
    page = detail_url(organization.projects.get())
    assert strict.get(page.replace("change", "disable")).url == page
    assert strict.post(page.replace("change", "disable")).status_code == 403
    assert lax.post(page, {"state": "disabled"}).status_code == 403
    assert Project.objects.get().enabled


def test_a_member_who_is_removed_loses_the_console_and_the_gateway(organization, api, other_org_api):
    person, others = logged_in_client(organization, "member"), Organization.objects.get(name="Second")
    scope = Scope.for_user(person.user)
    assert (scope.covers(organization.pk, "any"), scope.covers(others.pk, "any")) == (True, False)
    api.delete(f"members/{person.user.memberships.get().pk}")
    assert Scope.for_user(person.user).is_empty
    assert person.get("/admin/").url.startswith("/admin/login/")
    assert person.get("/admin/", headers=HTMX_HEADERS).headers["HX-Refresh"] == "true"
