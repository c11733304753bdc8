"""The console's front page, and its forms that create and edit objects."""

import html
import re
from datetime import timedelta
from functools import partial

import pytest
from django.db import connection
from django.db.models import F
from django.utils import timezone
from django.utils.html import strip_tags

from billing import months
from billing.models import Spend
from environments.catalog.models import Template
from environments.kinds.challenges.models import Instance
from environments.kinds.sandboxes.models import Session
from environments.kinds.workspaces.models import Environment
from environments.pools.models import Pool
from environments.runtime import current
from kimo.console import problems
from kimo.console.links import changelist_url, detail_url
from kimo.core.models import Change
from kimo.core.observability import heartbeats
from projects.models import ApiKey, Member, Organization, Project
from tests.support.api import Api
from tests.support.console import HTMX_HEADERS, logged_in_client, post_action, post_bulk_action
from tests.support.cost import insert_copies, measure_cost


@pytest.fixture
def owner(organization):
    return logged_in_client(organization, "owner")


def visible_text(answer, section=None):
    text = re.search(rf'id="{section}">(.*?)</section>', answer.text, re.S)[1] if section else answer.text
    return " ".join(html.unescape(strip_tags(text.replace("<", " <"))).split())


def secret(answer):
    return re.search(r'id="secret">(.*?)<', answer.text)[1]


def test_the_front_page_says_what_is_wrong_and_why_without_asking_the_runtime(api, owner, monkeypatch):
    assert "Nothing is stuck" in visible_text(owner.get("/admin/"), "problems")
    template = api.template(name="app", pool_size=2)["name"]
    _, stuck, woken = (api.environment(template=template, name=name).id for name in ("new", "stuck", "woken"))
    long_ago = timezone.now() - timedelta(hours=1)
    Environment.objects.update(changed_at=timezone.now() + timedelta(hours=1))
    Environment.objects.filter(pk=stuck).update(changed_at=long_ago, reason="No node has room")
    Environment.objects.filter(pk=woken).update(state="active")
    up = Change.objects.get(subject=woken).at + timedelta(seconds=2.5)
    Change.objects.create(subject=woken, source="starting", target="active", at=up)
    for team in range(6):
        instance = Instance.objects.get(pk=api.instance(template=template, team=str(team)).id)
        instance.transition_to(Instance.fail, reason=f"Cause {team}", actor="test")
    Change.objects.filter(subject=instance.pk).update(at=long_ago - timedelta(days=1))
    Instance.objects.update(started_at=F("created_at") + timedelta(milliseconds=40), warm=True)
    api.session(template=template).delete()
    Pool.objects.update(problem="Its command exited")
    for spender in (instance.project_id, instance.organization_id):
        Spend.objects.create(owner=spender, month=months.start_of(timezone.now()), amount="12.345")

    monkeypatch.setattr(current, "workloads", None)
    monkeypatch.setattr(heartbeats, "is_beating", lambda name: name != heartbeats.WATCH)
    page = owner.get("/admin/")
    problems_text = visible_text(page, "problems")
    causes = re.findall(
        r"Cause \d|No node has room|Its command exited|Deleted|new|\d more \w+", problems_text
    )
    assert sorted(causes) == [
        "1 more instance",
        *(f"Cause {n}" for n in range(1, 5)),
        "Its command exited",
        "No node has room",
    ]
    assert visible_text(page, "environments").endswith("1 active 2 starting")
    assert visible_text(page, "starts").endswith(
        "Environments, cold 2.5 s 2.5 s 1 Instances, warm 40 ms 40 ms 6"
    )
    assert "app for sessions 0 of 2" in visible_text(page, "pools")
    assert "12.35 USD" in visible_text(page, "spend")
    assert "The runtime or its watcher does not answer" in page.text
    assert owner.get(changelist_url(Instance, state="attention")).context["cl"].result_count == 5


def test_the_front_page_reads_few_rows_however_many_workloads_have_ended(api, owner, monkeypatch):
    monkeypatch.setattr(problems, "MAX_FAILURES", 5)  # At 200, PostgreSQL would scan these small tables.
    template = api.template()["name"]
    named = {"id": "'old-' || n", "created_at": "now()", "due_at": "NULL"}
    unique = dict.fromkeys(["host", "flag_digest"], named["id"])
    insert_copies(Environment(pk=api.environment(template=template).id), 3000, state="'deleted'", **named)
    insert_copies(Instance(pk=api.instance(template=template).id), 3000, state="'Failed'", **named, **unique)
    insert_copies(Session(pk=api.session(template=template).id), 3000, state="'failed'", **named)
    with connection.cursor() as cursor:
        cursor.execute(
            """INSERT INTO core_change (kind, subject, target, at, reason, actor)
            SELECT kind, 'old-' || n, 'failed', now(), '', ''
            FROM generate_series(1, 3000) n, unnest('{instance,session}'::text[]) kind;
            ANALYZE core_change"""
        )
    for client in (owner, logged_in_client(is_staff=True, is_superuser=True)):
        queries, rows = measure_cost(partial(client.get, "/admin/"))
        assert queries < 45
        assert rows < 300


def test_a_refused_form_keeps_its_input_and_names_the_cause(api, owner, organization):
    api.environment(template=api.template(name="app")["name"], name="taken")
    add = changelist_url(Environment) + "add/"
    typed = {
        "project": organization.projects.get().pk,
        "template": "app",
        "name": "<mine>",
        "env": "A=1=2\r\n",
    }
    mistakes = {
        "The project has an environment of this name": {"name": "taken"},
        "line 2": {"env": "A=1\r\nB"},
        "PORT is set by Kimo": {"env": "PORT=1"},
        "Must be from 1 to": {"app_ttl_s": "0"},
    }
    for cause, mistake in mistakes.items():
        form = owner.post(add, typed | mistake).context["form"]
        assert cause in str(form.errors[next(iter(mistake))])
        assert form["name"].value() == (typed | mistake)["name"]
    made = owner.post(add, typed | {"app_ttl_s": "2 Hours", "secret_env": "TOKEN=x"})
    environment = Environment.objects.get(name="<mine>")
    assert made.url == detail_url(environment)
    assert (environment.env, environment.secret_env, environment.public) == (
        {"A": "1=2"},
        {"TOKEN": "x"},
        False,
    )
    assert (environment.agent_ttl_s, environment.trace.get().actor) == (7200, f"user:{owner.user}")
    refused = post_action(owner, environment, "edit", name="taken", app_ttl_s="3h")
    assert ('value="3h"' in refused.text, "has an environment of this name" in refused.text) == (True, True)

    session = Session.objects.get(pk=api.session().id)
    post_action(owner, session, "stop")
    assert Session.objects.get().state_reason == "client_delete"

    add = changelist_url(Template) + "add/yaml/"
    for definition, cause in {
        '{\n"name": "a" "b"}': "line 2",
        '{"name": "a", "comand": "x"}': "Did you mean command",
    }.items():
        assert cause in visible_text(owner.post(add, {"definition": definition}))
    owner.post(add, {"definition": '{"name": "mine"}'})
    assert not Template.objects.get(name="mine").by_staff
    Template.objects.update(by_staff=True)
    post_action(owner, Template.objects.get(name="mine"), "rebuild")
    assert not Template.objects.get(name="mine", state="ready").by_staff


def test_a_new_organization_starts_a_public_session_without_making_a_template(owner, organization):
    add = changelist_url(Session) + "add/"
    form = owner.get(add + "?public=on").context["form"]
    assert not form["public"].value(), "A link from a workload must not fill in a form"
    chosen = {"project": organization.projects.get().pk, "public": "on"}
    assert "Public" in visible_text(owner.post(add, chosen, follow=True))
    assert Session.objects.get(template__name="base").public


def test_an_owner_who_steps_down_is_not_sent_to_a_page_for_owners(owner, organization):
    logged_in_client(organization, "owner")
    assert (
        post_action(owner, owner.user.memberships.get(), "change_role", role="member")["HX-Redirect"]
        == "/admin/"
    )


def test_an_owner_sets_up_an_organization(owner, organization):
    def create(kind, **fields):
        return owner.post(f"/admin/{kind}/add/", fields)

    assert "Create the first" in owner.get("/admin/volumes/volume/").text
    create("projects/project", name="ctf", spend_cap="1500")
    project = Project.objects.get(name="ctf", spend_cap=1500)
    assert (
        'value="1500.00"'
        in owner.get(detail_url(project).replace("change", "set_limits"), headers=HTMX_HEADERS).text
    )
    post_action(owner, project, "edit", name="finals", closes_at="2100-01-31 18:00")
    post_action(owner, project, "set_limits", spend_cap="")
    assert Project.objects.get(name="finals", spend_cap=None).closes_at.hour == 18
    create("volumes/volume", project=project.pk, name="data", size_gib="2")
    assert secret(
        create("webhooks/webhook", url="http://127.0.0.1:1/", events=["instance.*", "run.*"])
    ).startswith("whsec_")

    assert (
        "Name the project" in create("projects/apikey", name="ctfd", only="instances", member="nobody").text
    )
    key = Api.in_process(
        secret(create("projects/apikey", name="ctfd", only="instances", member="nobody", project=project.pk))
    )
    assert (key.read("me")["only"], key.read("me")["project"]) == ("instances", project.pk)
    assert "Only the instances of finals" in owner.get(changelist_url(ApiKey)).text
    revoke = partial(post_bulk_action, owner, ApiKey, "revoke", key.read("me")["key"])
    assert "Revoke 1 API key?" in visible_text(revoke(confirmed=False))
    assert key.get("me").status_code == 200
    revoke()
    assert key.get("me").status_code == 401

    create("projects/member", email="Two@example.com", role="member")
    second, first = Member.objects.get(user__username="two@example.com"), owner.user.memberships.get()
    assert "last owner" in post_action(owner, first, "remove").text
    (
        post_action(owner, second, "change_role", role="owner"),
        post_action(owner, organization, "edit", name="Renamed"),
    )
    assert owner.get(changelist_url(ApiKey) + "add/").context["form"]["member"].value() == first.pk
    assert post_action(owner, first, "remove")["HX-Redirect"] == "/admin/"
    assert list(Organization.objects.get(name="Renamed").members.all()) == [second]

    staff = logged_in_client(is_staff=True, is_superuser=True)
    staff.post(changelist_url(Organization) + "add/", {"name": "Lab"})
    post_action(staff, Organization.objects.get(name="Lab"), "set_quota", max_sessions="3")
    assert Organization.objects.get(name="Lab").max_sessions == 3
