"""The console's forms and buttons act once, change only what was asked, and say when they did less."""

import html
import re
from datetime import timedelta
from functools import partial

import pytest
from django.apps import apps
from django.contrib.auth.management import create_permissions
from django.contrib.auth.models import Permission, User
from django.utils import timezone

from billing import example_prices
from billing.models import Price
from environments.catalog.models import Template
from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes.models import Session
from environments.kinds.workspaces.models import Environment
from environments.volumes.models import Volume
from kimo.console.links import changelist_url, detail_url
from kimo.core import crypto
from kimo.core.db.connections import connection_scope
from kimo.core.models import IdempotentRequest
from projects.models import ApiKey, Member, Organization
from projects.webhooks.models import Event, Webhook
from tests.support.console import (
    HTMX_HEADERS,
    action_url,
    logged_in_client,
    messages_of,
    post_action,
    post_bulk_action,
    read_form,
)
from tests.support.people import add_person, console_of
from tests.support.waiting import run_concurrently


@pytest.fixture
def owner(organization):
    return logged_in_client(organization, "owner")


@pytest.fixture
def superuser(organization):
    return logged_in_client(is_staff=True, is_superuser=True)


def open_dialog(client, instance, action):
    return client.get(action_url(instance, action), headers=HTMX_HEADERS)


def environment_row(api, **body):
    return Environment.objects.get(pk=api.environment(**body).id)


@pytest.mark.parametrize("model", [Environment, Session, Volume, Organization])
def test_a_form_that_is_sent_several_times_at_once_creates_one_object(api, superuser, organization, model):
    url, template = f"{changelist_url(model)}add/", api.template()["name"]
    fields = read_form(superuser.get(url)) | {"project": organization.projects.get().pk, "template": template}
    fields |= {"name": "Lab"} if model is Organization else {}
    before = model.objects.count()
    send = connection_scope()(lambda: superuser.post(url, fields).url)

    assert len(set(run_concurrently(*[send] * 4))) == 1
    assert model.objects.count() == before + 1
    superuser.post(url, fields | {"name": "another"})
    assert model.objects.count() == before + 2, "The same form with other values is a new request"


def test_a_reload_shows_the_same_secret_for_a_while_and_stores_it_sealed(owner):
    url = f"{changelist_url(ApiKey)}add/"
    fields = read_form(owner.get(url)) | {"name": "robot"}
    first, second = (owner.post(url, fields).context["secret"].value for _ in range(2))
    assert first == second
    assert first not in IdempotentRequest.objects.get().sealed_answer

    IdempotentRequest.objects.update(created_at=timezone.now() - timedelta(minutes=11))
    late = owner.post(url, fields, follow=True).text
    assert (first in late, "This was done already" in late) == (False, True)
    assert ApiKey.objects.filter(name="robot").count() == 1


def test_a_dialog_that_is_sent_again_acts_once_even_if_its_object_is_gone(superuser, organization, api):
    fields = read_form(open_dialog(superuser, organization, "give_credit")) | {
        "amount": "5",
        "reason": "Gift",
    }
    for _ in range(2):
        superuser.post(action_url(organization, "give_credit"), fields, headers=HTMX_HEADERS)
    assert api.read("balance")["credits"] == "5.00"

    member = Member.objects.get(pk=add_person(api, "ann").member)
    fields, url = read_form(open_dialog(superuser, member, "remove")), action_url(member, "remove")
    answers = [superuser.post(url, fields, headers=HTMX_HEADERS)["HX-Redirect"] for _ in range(2)]
    assert answers == [changelist_url(Member)] * 2


def test_a_button_that_no_longer_applies_does_nothing_and_says_so(api, owner):
    environment = environment_row(api)
    fields = read_form(open_dialog(owner, environment, "suspend"))
    api.delete(f"environments/{environment.pk}")
    answer = owner.post(action_url(environment, "suspend"), fields, headers=HTMX_HEADERS)
    assert "Nothing was done. It has changed since the page was shown, and is deleted now" in answer.text

    post_bulk_action(owner, Environment, "suspend", environment.pk, environment_row(api).pk)
    assert messages_of(owner) == ["Suspend: done for 1 of 2."]


def test_an_edit_keeps_what_it_did_not_change(api, owner):
    odd = {"PEM": "a\nb\n", "QUOTED": 'it\'s "#1" $HOME ', "EMPTY": ""}
    environment = environment_row(api, public=True, env=odd, secret_env={"A": "secret-1", "B": "secret-2"})
    dialog = open_dialog(owner, environment, "edit")
    assert "secret-1" not in dialog.text
    fields, url = read_form(dialog), action_url(environment, "edit")
    owner.post(url, fields, headers=HTMX_HEADERS)
    assert messages_of(owner) == ["Nothing was changed, because the form was as before."]

    api.patch(
        f"environments/{environment.pk}", json={"name": "renamed meanwhile", "env": odd | {"LATE": "2"}}
    )
    changes = {"public": "", "env": f"{fields['env']}\r\nNEW=1", "secret_env": "C=3", "remove_secrets": ["B"]}
    refused = owner.post(url, fields | changes | {"app_ttl_s": "soon"}, headers=HTMX_HEADERS)
    owner.post(url, read_form(refused) | {"app_ttl_s": "1h"}, headers=HTMX_HEADERS)
    environment = Environment.objects.get()
    assert (environment.name, environment.public) == ("renamed meanwhile", False)
    assert (environment.env, environment.secret_env) == (
        odd | {"NEW": "1", "LATE": "2"},
        {"A": "secret-1", "C": "3"},
    )
    assert "until you suspend it and wake it" in messages_of(owner)[0]


def test_a_new_version_copies_all_that_is_left_alone(api, owner, organization):
    definition = {
        "name": "full",
        "image": "registry.example.com/app:1",
        "registry_auth": {"username": "robot", "password": "hush"},
        "command": ["python3", "-c", "print('a b')"],
        "env": {"ON": "yes", "N": "007"},
        "files": {"a.txt": "one\n\ttwo \n"},
        "ports": [{"name": "site", "port": 80, "activity": "agent"}, {"port": 22, "protocol": "tcp"}],
        "readiness": {"path": "/up"},
        "services": [{"name": "cache", "command": "sleep 1"}],
        "egress": ["1.1.1.0/24"],
        "ttl": 90.5,
    }
    first = Template.objects.get(pk=api.create("templates", **definition)["id"])
    for button in ("new_version", "edit_yaml"):
        assert "hush" not in open_dialog(owner, first, button).text
        assert post_action(owner, first, button)["HX-Redirect"] == detail_url(first)
        assert "No new version was made" in messages_of(owner)[0]

    def new_version(**changes):
        post_action(owner, first, "new_version", **changes)
        return Template.objects.latest("created_at")

    second = new_version(image="registry.example.com/app:2", ports="80, 22/tcp 9000")
    expected = first.stored_definition | {"image": "registry.example.com/app:2"}
    expected["ports"] = [*expected["ports"], {"name": "port-9000", "port": 9000}]
    assert second.stored_definition == expected
    assert crypto.unseal(second.sealed_registry_auth, organization.pk)["password"] == "hush"
    rotated = {
        "image": "registry.example.com/app:3",
        "registry_auth": {"username": "robot", "password": "new"},
    }
    api.create("templates", **definition | rotated)
    assert (
        crypto.unseal(new_version(image=rotated["image"]).sealed_registry_auth, organization.pk)["password"]
        == "new"
    )
    assert not new_version(image="elsewhere.example.com/app:2").sealed_registry_auth
    assert "is not a port" in post_action(owner, first, "new_version", ports="eighty").text
    refused = post_action(owner, first, "edit_yaml", definition="name: full\nenv_file: /etc/passwd\n")
    assert "line 2" in refused.text


def test_an_extension_past_the_closing_time_says_what_it_gave(api, owner, organization):
    instance, now = api.instance({"ttl": "30m", "max_ttl": "9h"}), timezone.now()
    Instance.objects.update(state="Running", started_at=now, expires_at=now + timedelta(minutes=30))
    api.patch("projects/default", json={"closes_at": (now + timedelta(hours=1)).isoformat()})
    extend = partial(post_action, owner, Instance.objects.get(pk=instance.id), "extend")
    for ttl, said in [("45m", None), ("2h", "extended less than you asked"), ("3h", "was not extended")]:
        extend(ttl=ttl)
        shown = messages_of(owner)
        assert re.search(f"{said}.*project closes", shown[0]) if said else shown == []


def test_a_replay_that_nobody_wants_says_so_and_a_refresh_leaves_the_message(api, owner):
    api.template()
    post_action(owner, Event.objects.first(), "replay")
    assert "no enabled webhook" not in owner.get("/admin/", headers={"Kimo-Refresh": "true"}).text
    assert messages_of(owner) == ["Nothing was sent, because no enabled webhook subscribes to this event."]


def test_changing_a_coming_price_corrects_it(staff, superuser):
    example_prices.add_example_prices()
    meter = "tier1.session_s"
    today = Price.objects.get(meter=meter).unit_price
    coming = staff.create("prices", meter=meter, unit_price="9", starts_at="2100-01-01T00:00Z")
    row = Price.objects.get(pk=coming["id"])
    (button,) = (each for each in superuser.get(detail_url(row)).context["buttons"] if not each.action.danger)
    superuser.post(button.url, {"unit_price": "2"}, headers=HTMX_HEADERS)
    assert [each.unit_price for each in Price.objects.filter(meter=meter).order_by("starts_at")] == [today, 2]


def test_a_volume_in_error_can_be_deleted(api, owner):
    api.volume()
    Volume.objects.update(state="error")
    post_action(owner, Volume.objects.get(), "remove")
    assert Volume.objects.get().state in ("deleting", "deleted")


def test_staff_with_several_organizations_must_choose_one(superuser, organization, other_org_api):
    answer = superuser.post(f"{changelist_url(Member)}add/", {"email": "ann@example.com", "role": "owner"})
    assert ("Choose the organization." in answer.text, 'value="ann@example.com"' in answer.text) == (
        True,
        True,
    )
    assert not Member.objects.exists()


def test_a_members_limit_to_projects_is_set_kept_and_lifted(api, owner):
    project = api.create("projects", name="one")["id"]
    member = Member.objects.get(pk=add_person(api, "ann").member)
    for changes, expected in [
        ({"projects": [project]}, [project]),
        ({"role": "user"}, [project]),
        ({"projects": []}, []),
        ({"limited": "", "projects": [project]}, None),
    ]:
        post_action(owner, member, "change_role", **changes)
        assert Member.objects.get(pk=member.pk).project_ids == expected

    stale = read_form(open_dialog(owner, member, "change_role"))
    api.patch(f"members/{member.pk}", json={"projects": [project]})
    owner.post(action_url(member, "change_role"), stale | {"role": "member"}, headers=HTMX_HEADERS)
    assert api.read(f"members/{member.pk}")["projects"] == [project]


def test_members_share_from_a_list_and_users_learn_of_nobody(api):
    add_person(api, "bob"), add_person(api, "outsider", projects=[])
    for name, role, listed in [("ann", "member", {"bob"}), ("pupil", "user", set())]:
        person = add_person(api, name, role)
        environment, console = environment_row(api, owner=person.email), console_of(person)
        dialog = html.unescape(open_dialog(console, environment, "share").text)
        assert set(re.findall(r"(\w+)@example.com", dialog)) == listed
        post_action(console, environment, "share", shared_with=["bob@example.com"])
        assert api.read(f"environments/{environment.pk}")["shared_with"] == ["bob@example.com"]


def test_staff_who_may_only_view_webhooks_do_not_act_through_a_limited_membership(api):
    create_permissions(apps.get_app_config("webhooks"), verbosity=0)
    webhook = Webhook.objects.get(
        pk=api.create("webhooks", url="http://127.0.0.1:1/", project="default")["id"]
    )
    viewer = console_of(add_person(api, "ann", projects=["default"]))
    User.objects.filter(pk=viewer.user.pk).update(is_staff=True)
    viewer.user.user_permissions.add(Permission.objects.get(codename="view_webhook"))
    assert viewer.get(detail_url(webhook)).context["buttons"] == []
    assert post_action(viewer, webhook, "edit", url="http://127.0.0.1:2/").status_code == 403


def test_a_bulk_action_of_staff_on_a_personal_environment_is_audited(api, superuser):
    environment = environment_row(api, owner=add_person(api, "ann").email)
    post_bulk_action(superuser, Environment, "suspend", environment.pk)
    assert Event.objects.filter(type="environment.staff_entered", subject=environment.pk).exists()


def test_a_user_sees_no_other_projects_and_a_limited_member_no_audit_of_the_organization(api, organization):
    api.create("projects", name="merger")
    assert "merger" not in console_of(add_person(api, "ann", "user")).get(changelist_url(Environment)).text
    for name, projects, is_shown in [("bob", ["default"], False), ("cat", None, True)]:
        page = console_of(add_person(api, name, projects=projects)).get(detail_url(organization))
        assert ("field-audit" in page.text) == is_shown


def test_a_removed_tier_breaks_no_page_and_is_not_silently_replaced(api, owner, settings):
    session = Session.objects.get(pk=api.session({"tier": 2}).id)
    Session.objects.update(workspace_bytes=2**40)
    settings.TIERS = settings.TIERS[:1]
    assert [owner.get(url).status_code for url in ("/admin/", detail_url(session))] == [200, 200]
    assert "There is no tier 2" in post_action(owner, session.template, "new_version", ttl="5m").text


def test_a_deploy_of_a_template_refuses_a_command_that_it_would_ignore(api, owner):
    environment = environment_row(api)
    answer = post_action(owner, environment, "deploy", template=environment.template.name, app_command="ls")
    assert "apply only to an archive" in answer.text
