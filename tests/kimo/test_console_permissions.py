"""Permissions and tenant isolation on every route of the console."""

import re
from datetime import timedelta

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Group, Permission, User
from django.core.exceptions import ImproperlyConfigured
from django.test import Client
from django.urls import URLResolver
from django.utils import timezone

from billing import example_prices, months
from billing.console import MeteredAdmin
from billing.models import BillingInterval, Price, Spend, Usage
from billing.payments.models import Charge
from environments.kinds.workspaces.models import Environment
from environments.nodes.models import Node
from environments.snapshots.models import Snapshot
from kimo.console.links import changelist_url, detail_url
from kimo.console.permissions import ScopedAdmin
from kimo.console.site import ConsoleSite
from kimo.core.models import Change
from projects.access import Scope
from projects.models import ApiKey, Member, Organization, Project
from tests.support.console import HTMX_HEADERS, logged_in_client, post_action
from tests.support.people import add_person, console_of

admin.autodiscover()

SECRET = "zebra"
MARKUP = f"<b>{SECRET}</b>"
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
# A member may do what their API key may. Actions that neither table lists are for staff.
MEMBER_ACTIONS = {
    "environment": {"add", "open", "wake", "retry", "restart", "suspend", "publish", "remove"}
    | {"snapshot", "restore", "rollback", "share"},
    "launchlink": {"add", "remove"},
    "instance": {"add", "open", "extend", "restart", "remove"},
    "session": {"add", "open", "pause", "resume", "snapshot", "stop", "start_again"},
    "template": {"add", "rebuild", "cancel", "deprecate"},
    "webhook": {"add", "ping", "enable", "disable", "remove"},
    "volume": {"add", "remove"},
    "project": {"add", "edit"},
    "run": {"cancel"},
    "snapshot": {"remove"},
    "delivery": {"replay"},
    "event": {"replay"},
    "pool": set(),
    "invoice": set(),
    "credit": set(),
    "organization": set(),
}
OWNER_ACTIONS = MEMBER_ACTIONS | {
    "environment": MEMBER_ACTIONS["environment"] | {"set_owner"},
    "project": {"add", "edit", "set_limits", "remove", "undelete"},
    "organization": {"edit", "set_cap", "remove", "undelete"},
    "signinrule": {"remove"},
    "member": {"add", "change_role", "remove"},
    "apikey": {"add", "revoke"},
    "charge": set(),
}


@pytest.fixture
def samples(organization, staff, api):
    """Return an object of each console model, made in the first organization with SECRET in its name."""
    staff.patch(f"organizations/{organization.pk}", json={"name": MARKUP})
    project = api.create("projects", name=MARKUP)["id"]
    api.create("webhooks", url=f"http://127.0.0.1:1/{SECRET}", description=MARKUP)
    api.create("members", email=f"{SECRET}@example.com"), api.create("keys", name=MARKUP)
    staff.create("credits", organization=organization.pk, amount="1", reason=MARKUP)
    template = api.template(name=SECRET, pool_size=1)
    api.create("launch-links", template=SECRET, project=project)
    staff.create("sign-in-rules", organization=organization.pk, group=MARKUP)
    place = {"template": SECRET, "project": project}
    api.environment(name=MARKUP, **place), api.instance(team=MARKUP, **place), api.volume(name=MARKUP)
    (session := api.session(metadata={"a": MARKUP}, **place)).start(MARKUP)
    owned = {"organization": organization, "project_id": project, "template_id": template["id"]}
    for made in (
        Snapshot(name=MARKUP, tier=1, source_id=session.id, **owned),
        Charge(invoice=organization.invoices.get(), payment_intent=MARKUP),
        Node(name=MARKUP, cpu=1, memory_mib=1),
    ):
        made.save_new(reason=MARKUP, actor="test")
    month = months.start_of(timezone.now())
    Spend.objects.create(owner=project, month=month, amount=7)
    used = {"organization": organization, "project_id": project, "size_bytes": 0, "meter": "tier1.session_s"}
    used |= {"started_at": month, "ended_at": month + timedelta(seconds=7)}
    interval, draft = BillingInterval.objects.create(**used), organization.invoices.get()
    Usage.objects.create(interval=interval, invoice=draft, quantity=7, unit_price=1, **used)
    Project.objects.filter(pk=project).update(state="disabled", reason=MARKUP)
    Group.objects.create(name=MARKUP), example_prices.add_example_prices()
    filters = {ApiKey: {"name": MARKUP}, Project: {"pk": project}, Organization: {"pk": organization.pk}}
    filters[apps.get_model("webhooks.Event")] = {"project": project}
    return {model: model.objects.filter(**filters.get(model, {}))[0] for model in admin.site._registry}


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
        if "<" in route:
            assert outsider.post(path, {"reason": "x", "post": "yes"}).status_code in (403, 404), route
        elif route.endswith("/add/"):
            theirs = {"project": project.pk, "template": SECRET, "name": "n", "email": "a@example.com"}
            assert outsider.post(f"{path}?organization={organization.pk}", theirs).status_code in (403, 404)
            assert not private_text.search(outsider.get(path).text), route
        else:
            assert route in ROUTES_WITHOUT_OBJECT or route.count("/") == 2, (
                "A new kind of route needs its own check"
            )
            assert not private_text.search(outsider.get(path).text), route

    for model, sample in samples.items():
        assert outsider.get(detail_url(sample)).status_code == 404, model
        for action in getattr(admin.site.get_model_admin(model), "bulk_actions", ["delete_selected"]):
            chosen = {"action": action, "_selected_action": sample.pk, "confirmed": "", "post": "yes"}
            assert SECRET not in outsider.post(changelist_url(model), chosen).text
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
def test_a_person_may_do_in_each_organization_what_their_key_could(samples, organization, other_org_api):
    person = logged_in_client(organization, "member")
    Member.objects.create(
        organization=Organization.objects.get(name="Second"), user=person.user, role="owner"
    )

    def allowed_actions(model):
        pages, page = admin.site.get_model_admin(model), detail_url(samples[model]).removesuffix("change/")
        asked = {name: f"{page}{name}/" for name in pages.actions_detail}
        asked["add"] = f"{changelist_url(model)}add/?organization={organization.pk}"
        return {
            name for name, path in asked.items() if person.get(path, headers=HTMX_HEADERS).status_code == 200
        }

    def rights():
        pages = {model: person.get(detail_url(sample)) for model, sample in samples.items()}
        assert not any(MARKUP in page.text for page in pages.values())
        return {
            model._meta.model_name: allowed_actions(model)
            for model, page in pages.items()
            if page.status_code == 200
        }

    assert rights() == MEMBER_ACTIONS
    assert "Set spend cap" not in person.get(detail_url(organization)).text
    organization.members.filter(user=person.user).update(role="owner")
    assert rights() == OWNER_ACTIONS
    assert "Set spend cap" in person.get(detail_url(organization)).text
    assert person.get(detail_url(ApiKey.objects.get(staff=True))).status_code == 404
    sidebar = person.get("/admin/").text
    assert [changelist_url(model) in sidebar for model in (Member, Node, Price, User)] == [
        True,
        False,
        False,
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
            assert not hidden_ids.search(b"".join(answer).decode(errors="replace")), route
        elif not route.endswith("<path:object_id>/"):
            assert person.post(path, {"reason": "x", "post": "yes"}).status_code in (403, 404), route
    for model, sample in hidden.items():
        assert person.get(detail_url(sample)).status_code in (403, 404), model
        for action in getattr(admin.site.get_model_admin(model), "bulk_actions", []):
            person.post(
                changelist_url(model), {"action": action, "_selected_action": sample.pk, "confirmed": ""}
            )
    assert all_rows() == before

    listed = {
        model._meta.model_name for model in samples if person.get(changelist_url(model)).status_code == 200
    }
    shared = {"webhook", "delivery", "invoice", "credit"}
    if role == "user":
        assert listed == {"environment", "apikey"}
    else:
        assert listed == {*MEMBER_ACTIONS, "apikey"} - (shared if is_limited else set())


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
    assert staff.post(environments, {"action": "remove", "_selected_action": "\0"}).status_code == 400
    assert staff.get(f"{environments}?state=x&project=y&p=99999999999999999999&o=77").status_code == 200
    assert (
        staff.post(changelist_url(User), {"action": "delete_selected", "_selected_action": "x"}).status_code
        == 400
    )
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


def test_only_the_open_action_runs_without_confirmation():
    buttons = [
        getattr(pages, name).action
        for pages in admin.site._registry.values()
        for name in pages.actions_detail
    ]
    assert {action.label for action in buttons if action.is_instant} == {"Open"}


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
    page = detail_url(project := organization.projects.get())
    assert strict.get(page.replace("change", "disable")).url == page
    assert post_action(strict, project, "disable").status_code == 403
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
