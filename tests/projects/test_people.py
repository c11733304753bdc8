"""Personal environments, roles, members who are limited to projects, keys that expire, and launch links."""

import itertools

import pytest
from django.contrib.auth.models import User

from environments.kinds.workspaces.models import Environment
from kimo.console.links import detail_url
from projects.access import Scope
from projects.models import ApiKey
from projects.webhooks.models import Webhook
from tests.support.api import Snapshot, expect
from tests.support.console import HTMX_HEADERS, logged_in_client, post_action
from tests.support.people import add_person, console_of
from tests.support.runtimes import row_of, run_due
from tests.support.waiting import later, run_concurrently


@pytest.fixture
def ann(api):
    return add_person(api, "ann")


@pytest.fixture
def bob(api):
    return add_person(api, "bob")


def test_a_personal_environment_is_seen_only_by_its_people_and_by_owners(ann, bob, api):
    mine = ann.environment(owner="me")
    owner = add_person(api, "olga", "owner")

    assert [each.get(mine.path).status_code for each in (ann, owner, api, bob)] == [200, 200, 200, 404]
    assert (bob.all("environments"), bob.all("events", subject=mine.id)) == ([], [])
    assert console_of(bob).get(detail_url(row_of(mine))).status_code == 404

    assert mine.patch(shared_with=["Bob@example.com"])["shared_with"] == [bob.email]
    assert console_of(bob).get(detail_url(row_of(mine))).status_code == 200
    assert bob.post(f"{mine.path}:login").status_code == 200
    assert (
        bob.delete(mine.path).status_code == bob.patch(mine.path, json={"shared_with": []}).status_code == 403
    )
    assert post_action(console_of(bob), row_of(mine), "remove").status_code == 403
    (change,) = api.all("events", type="environment.access_changed")
    assert change["data"]["changes"] == {"shared_with": {"from": [], "to": [bob.email]}}

    api.delete(f"members/{bob.member}")
    assert mine["shared_with"] == []


def test_only_an_owner_gives_an_environment_to_someone(ann, bob, api):
    shared, template = ann.environment(), ann.template()["name"]
    refused = {
        403: [
            ann.patch(shared.path, json={"owner": "me"}),
            ann.post("environments", json={"template": template, "owner": bob.email}),
        ],
        400: [
            ann.post("environments", json={"template": template, **body})
            for body in (
                {"owner": "me", "public": True},
                {"shared_with": [bob.email]},
                {"owner": "me", "shared_with": ["x@y.z"]},
            )
        ],
    }
    assert all(answer.status_code == status for status, answers in refused.items() for answer in answers)
    expect(api.patch(shared.path, json={"owner": bob.email}), 200)
    assert (ann.get(shared.path).status_code, len(bob.all("environments", owner="me"))) == (404, 1)
    expect(api.patch(shared.path, json={"owner": None}), 200)
    assert shared["owner"] is None


def test_the_check_of_one_workload_agrees_with_the_filter_of_a_list(api, staff):
    api.create("projects", name="lab")
    people = [
        add_person(api, f"{role}{index}", role, **limit)
        for role in ("member", "user")
        for index, limit in enumerate([{}, {"projects": ["lab"]}])
    ]
    people.append(add_person(api, "owner", "owner"))
    template = api.template()["name"]
    for project in ("default", "lab"):
        api.environment(template=template, project=project)
    for owner, guest in itertools.permutations(people[1:4], 2):
        api.environment(template=template, project="lab", owner=owner.email, shared_with=[guest.email])
    api.environment(template=template, owner=people[0].email)
    api.with_new_key(project="lab"), api.with_new_key(project="default", member=people[1].member)

    scopes = [*map(Scope.for_key, ApiKey.objects.all()), *map(Scope.for_user, User.objects.all())]
    seen = set()
    for scope in scopes:
        rows = Environment.objects.all()
        covered = {each for each in rows if scope.covers(each.organization_id, each.project_id, each.people)}
        assert set(scope.restrict(rows)) == covered, scope
        seen.add(len(covered))
    assert seen == {0, 1, 3, 4, 5, 9}


def test_staff_entry_is_recorded_once_and_shown_to_the_environments_owner(ann, staff, api):
    mine, common = ann.environment(owner="me"), ann.environment()
    for path in (mine.path, mine.path, common.path):
        staff.read(path), api.read(path)
    operator = logged_in_client(is_staff=True, is_superuser=True)
    operator.get(detail_url(row_of(mine)))

    entries = ann.all("events", type="environment.staff_entered")
    actors = [f"user:{operator.user}", f"key:{staff.read('me')['key']}"]
    assert [(each["data"]["id"], each["data"]["actor"]) for each in entries] == [
        (mine.id, actor) for actor in actors
    ]
    assert str(operator.user) in console_of(ann).get(detail_url(row_of(mine))).text


def test_a_launch_link_gives_each_person_one_environment(api, client, other_org_api):
    api.create("projects", name="lab")
    link = api.create("launch-links", template=api.template()["name"], project="lab", app_ttl_s="2h")
    path = f"/launch/{link['id']}?path=/lab/tree%3Fa%3D1"
    ann, bob = (add_person(api, name, "user", projects=["lab"]) for name in ("ann", "bob"))
    clients = [console_of(person) for person in (ann, ann, ann, bob)]

    answers = run_concurrently(*(lambda each=each: each.get(path) for each in clients))

    made = {each["owner"]: each for each in api.all("environments")}
    assert (len(api.all("environments")), made[ann.email]["app_ttl_s"]) == (2, 7200)
    origins = [answer.url.partition("/.kimo/login?next=%2Flab%2Ftree%3Fa%3D1&")[0] for answer in answers]
    assert origins == [made[ann.email]["url"]] * 3 + [made[bob.email]["url"]]
    assert client.get(path).url.startswith("/admin/login/?next=/launch/")
    for outsider in (add_person(api, "cai", projects=["default"]), add_person(other_org_api, "dan", "owner")):
        assert console_of(outsider).get(path).status_code == 403

    api.patch("projects/lab", json={"quota": {"workloads": 2}})
    full = console_of(add_person(api, "eve", "user")).get(path)
    assert (full.status_code, "quota of workloads is 2" in full.text) == (429, True)
    api.delete(f"launch-links/{link['id']}")
    assert (clients[0].get(path).status_code, len(api.all("environments"))) == (404, 2)


def test_a_key_expires_and_shows_its_last_use(api):
    key = api.with_new_key(ttl="1h")
    shown = lambda: api.read(f"keys/{key.key_id}")  # noqa: E731
    assert shown()["last_used_at"] is None
    key.read("me")
    first_use = shown()["last_used_at"]
    with later(3500):
        key.read("me")
        assert shown()["last_used_at"] > first_use
    with later(3601):
        assert "has expired" in expect(key.get("me"), 401)["error"]["message"]
    assert api.post("keys", json={"expires_at": 1}).status_code == 400


def test_the_last_active_owner_cannot_leave(api):
    active, inactive = add_person(api, "ann", "owner"), add_person(api, "bob", "owner")
    User.objects.filter(username=inactive.email).update(is_active=False)
    assert api.delete(f"members/{active.member}").status_code == 400
    assert api.patch(f"members/{active.member}", json={"role": "member"}).status_code == 400
    assert api.delete(f"members/{inactive.member}").status_code == 200


def test_a_members_webhook_gets_only_what_they_see_and_stops_when_they_leave(ann, bob, api, receiver):
    server = receiver()
    webhook = bob.create("webhooks", url=server.url, events=["environment.*"])["id"]
    ann.environment(owner="me")
    common = ann.environment()
    run_due("delivery")
    assert {each.event["data"]["id"] for each in server.requests} == {common.id}

    server.requests.clear(), common.do("suspend")
    api.delete(f"members/{bob.member}")
    common.delete(), run_due("delivery")
    assert (server.requests, Webhook.objects.get(pk=webhook).state) == ([], "disabled")


@pytest.mark.parametrize("cidr", ["10.0.0.0/8", "0.0.0.0/0", "192.168.1.1/32", "fd00::/8"])
def test_only_staff_open_a_private_range(api, staff, cidr):
    assert (
        "only staff"
        in expect(api.post("templates", json={"name": "a", "egress": [cidr]}), 403)["error"]["message"]
    )
    assert staff.create("templates", name="a", egress=[cidr])["egress"] == [cidr]
    assert api.create("templates", name="b", egress=["8.8.8.0/24"])


def take_snapshot(runtime, person, environment):
    snapshot = Snapshot(person, runtime.settle(environment, "active").do("snapshot", 201))
    runtime.reconcile_until(environment, lambda: run_due("snapshot") or snapshot["state"] == "ready")
    return snapshot


def test_a_personal_environments_snapshots_and_their_copies_are_personal(runtime, ann, bob, api):
    snapshot = take_snapshot(runtime, ann, ann.environment(owner="me", shared_with=[bob.email]))

    assert add_person(api, "cai").get(snapshot.path).status_code == 404
    assert (
        bob.delete(snapshot.path).status_code == bob.patch(snapshot.path, json={"ttl": 1}).status_code == 403
    )
    owners = [each.create("environments", snapshot_id=snapshot.id)["owner"] for each in (bob, api)]
    assert owners == [bob.email, ann.email]
    for names in ([], [bob.email]):
        copy = ann.create("environments", snapshot_id=snapshot.id, shared_with=names)
        assert (copy["owner"], copy["shared_with"]) == (ann.email, names)


def test_a_personal_snapshots_files_reach_the_whole_project_only_on_request(runtime, ann):
    mine = ann.environment(owner="me")
    body = {"snapshot_id": take_snapshot(runtime, ann, mine).id}
    common = runtime.settle(ann.environment(), "active")

    for path in ("sessions", f"{common.path}:restore"):
        assert "It is personal" in expect(ann.post(path, json=body), 400)["error"]["message"]
    assert ann.post(f"{mine.path}:restore", json=body).status_code == 200
    assert ann.create("environments", owner=None, **body)["owner"] is None


def test_confirming_the_role_dialog_does_not_lift_a_limit_to_no_projects(api, organization):
    limited = organization.members.get(pk=add_person(api, "ann", projects=[]).member)
    owner = logged_in_client(organization, "owner")
    dialog = owner.get(detail_url(limited).replace("/change/", "/change_role/"), headers=HTMX_HEADERS)
    post_action(owner, limited, "change_role", **dialog.context["form"].initial | {"role": "user"})
    assert api.read(f"members/{limited.pk}").items() >= {"role": "user", "projects": []}.items()
