import json

import pytest

from projects.models import ApiKey
from tests.support.api import expect, status_and_code

FORBIDDEN, NOT_FOUND = (403, "forbidden"), (404, "not_found")


def test_a_new_organization_has_a_default_project(other_org_api):
    assert [project["name"] for project in other_org_api.all("projects")] == ["default"]
    assert [each["id"] for each in other_org_api.all("organizations")] == [
        other_org_api.read("me")["organization"]
    ]


def test_a_secret_is_shown_once_and_stored_hashed(api):
    made = api.create("keys", name="ci")
    assert "secret" not in api.read(f"keys/{made['id']}")
    assert made["secret"] not in json.dumps(list(ApiKey.objects.values()), default=str)


def test_a_revoked_key_stops_working(api):
    revoked = api.with_new_key()
    assert expect(api.delete(f"keys/{revoked.key_id}"), 200)["revoked_at"]
    assert revoked.get("me").status_code == 401


def test_another_organization_sees_nothing(api, other_org_api):
    environment, project = api.environment(), api.read("projects/default")["id"]
    (template,) = api.all("templates")
    for path in (environment.path, f"projects/{project}", f"templates/{template['id']}"):
        assert (
            status_and_code(other_org_api.get(path))
            == status_and_code(other_org_api.get(f"{path}/trace"))
            == NOT_FOUND
        )
    for verb in (
        "wake",
        "suspend",
        "restart",
        "retry",
        "publish",
        "keep-alive",
        "login",
        "ensure",
        "failure",
    ):
        assert status_and_code(other_org_api.post(f"{environment.path}:{verb}")) == NOT_FOUND
    assert (
        status_and_code(other_org_api.delete(environment.path))
        == status_and_code(other_org_api.patch(environment.path))
        == NOT_FOUND
    )
    assert status_and_code(other_org_api.get(f"{environment.path}/logs")) == NOT_FOUND
    assert status_and_code(other_org_api.delete(f"keys/{api.key_id}")) == NOT_FOUND
    assert other_org_api.all("environments") == other_org_api.all("templates") == []
    for reference in (template["name"], template["id"]):
        assert other_org_api.post("environments", json={"template": reference}).status_code == 400
    own = other_org_api.template()["name"]
    assert (
        status_and_code(other_org_api.post("environments", json={"template": own, "project": project}))
        == NOT_FOUND
    )


def test_a_project_key_sees_one_project(api):
    elsewhere, project = api.environment(), api.create("projects", name="Shop")
    project_key = api.with_new_key(project="shop")
    mine = project_key.environment(template=elsewhere["template"])
    assert mine["project"] == project["id"]
    assert [each["id"] for each in project_key.all("environments")] == [mine.id]
    assert status_and_code(project_key.get(elsewhere.path)) == NOT_FOUND
    for collection in ("keys", "projects", "templates", "members"):
        assert status_and_code(project_key.post(collection, json={"name": "x"})) == FORBIDDEN


def test_a_key_can_be_limited_to_one_projects_instances(api):
    elsewhere, project = api.instance(), api.create("projects", name="Finals")
    project_key = api.with_new_key(project="finals", only=" Instances")
    assert project_key.read("me")["only"] == api.read(f"keys/{project_key.key_id}")["only"] == "instances"
    mine = project_key.instance(template=elsewhere["template"])
    assert mine["project"] == project["id"]
    guess = {field: mine[field] for field in ("template", "team", "flag")}
    assert expect(project_key.post("/flags:check", json=guess), 200)["correct"]
    assert status_and_code(project_key.get(elsewhere.path)) == NOT_FOUND
    for collection in ("keys", "environments", "sessions", "templates", "events"):
        assert (
            status_and_code(project_key.get(collection))
            == status_and_code(project_key.post(collection))
            == FORBIDDEN
        )
    assert api.post("keys", json={"only": "instances"}).json()["error"]["fields"].keys() == {"project"}
    assert api.create("keys", only="")["only"] == ""


def test_keys_are_filtered_by_project(api):
    limited = api.with_new_key(project="default")
    assert [key["id"] for key in api.all("keys", project="default")] == [limited.key_id]


def test_staff_act_in_any_organization_and_create_in_their_own(staff, other_org_api):
    theirs = other_org_api.environment()
    assert expect(staff.post(f"{theirs.path}:suspend"), 200)["status"] == "suspended"
    assert staff.environment()["organization"] == staff.read("me")["organization"]


@pytest.mark.parametrize(
    ("path", "body"),
    [("organizations", {"name": "x"}), ("keys", {"staff": True}), ("projects/default:disable", {})],
)
def test_staff_only_routes_reject_other_keys(api, path, body):
    assert status_and_code(api.post(path, json=body)) == FORBIDDEN


def test_an_owner_cannot_touch_staff_keys_or_make_keys_elsewhere(api, staff, other_org_api):
    assert status_and_code(api.delete(f"keys/{staff.read('me')['key']}")) == NOT_FOUND
    assert (
        status_and_code(api.post("keys", json={"organization": other_org_api.read("me")["organization"]}))
        == NOT_FOUND
    )


def test_a_members_key_has_their_role_and_ends_with_them(api):
    api.create("members", email="owner@example.com", role="Owner")
    member = api.create("members", email="Member@Example.com")
    theirs = api.with_new_key(member=member["id"])
    assert status_and_code(theirs.post("keys")) == FORBIDDEN
    expect(api.patch(f"members/{member['id']}", json={"role": "owner"}), 200)
    assert theirs.post("keys").status_code == 201
    expect(api.delete(f"members/{member['id']}"), 200)
    assert theirs.get("me").status_code == 401


def test_the_last_owner_cannot_be_removed(api):
    owner = api.create("members", email="owner@example.com", role="owner")
    assert "last owner" in api.delete(f"members/{owner['id']}").json()["error"]["message"]


def test_project_names_are_unique_whatever_their_case(api):
    api.create("projects", name="Équipe")
    assert api.post("projects", json={"name": "équipe"}).json()["error"]["fields"].keys() == {"name"}


def test_a_project_with_a_template_gets_its_first_environment_or_is_not_made(api):
    project = api.create("projects", name="a", template=api.template()["name"])
    assert [each["status"] for each in api.all("environments", project=project["id"])] == ["starting"]
    assert api.post("projects", json={"name": "b", "template": "unknown"}).status_code == 400
    assert status_and_code(api.get("projects/b")) == NOT_FOUND


def test_a_disabled_project_suspends_and_rejects_work_until_it_is_enabled(api, staff):
    environment = api.environment()
    assert expect(staff.post("projects/default:disable", json={"reason": "Unpaid"}), 200)["enabled"] is False
    assert environment["status"] == "suspended"
    for verb in ("wake", "ensure", "keep-alive", "login"):
        assert status_and_code(api.post(f"{environment.path}:{verb}")) == (403, "project_disabled")
    assert status_and_code(api.post("environments", json={"template": environment["template"]})) == (
        403,
        "project_disabled",
    )
    assert expect(staff.post("projects/default:enable"), 200)["enabled"] is True
    assert environment.do("wake")["status"] == "starting"
    assert [change["reason"] for change in api.all("projects/default/trace")][1] == "Unpaid"
