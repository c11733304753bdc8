"""Quotas of organizations and projects."""

import pytest

from environments.kinds.workspaces.models import Environment
from environments.pools.models import Spare
from environments.runs import disk_usage
from kimo import config
from kimo.config import people
from projects import quotas
from tests.support.api import expect
from tests.support.console import post_action
from tests.support.people import add_person, console_of
from tests.support.runtimes import reconcile, reconcile_pools, row_of, run_due
from tests.support.waiting import eventually, later, run_concurrently


def limit(api, path="projects/default", **quota):
    return expect(api.patch(path, json={"quota": quota}), 200)


def met(response):
    """Return whose quota a 429 names, and which limit."""
    error = expect(response, 429)["error"]
    return error["quota"]["of"], error["quota"]["name"]


def used(api):
    return api.read("projects/default/quota")["used"]


def test_a_new_organization_has_a_finite_quota(staff, settings, monkeypatch):
    monkeypatch.delenv("KIMO_DEFAULT_QUOTA")
    settings.DEFAULT_QUOTA = people.default_quota()
    quota = staff.create("organizations", name="New", quota={"cpu": 3})["quota"]
    assert quota == {"workloads": 200, "cpu": 3, "memory_mib": 409600, "storage_gib": 500}
    for bad in ("cpus=1", "cpu=-1", "cpu=nan", "many"):
        monkeypatch.setenv("KIMO_DEFAULT_QUOTA", bad)
        with pytest.raises(config.BadSetting, match="KIMO_DEFAULT_QUOTA"):
            people.default_quota()


def test_racing_starts_of_all_kinds_stay_within_the_quota(api, staff, organization):
    limit(staff, f"organizations/{organization.pk}", workloads=4)
    template = api.template()["name"]
    bodies = [("environments", {}), ("sessions", {})] * 3 + [("instances", {"team": team}) for team in "abc"]

    answers = run_concurrently(
        *(
            lambda kind=kind, body=body: api.post(kind, json={"template": template, **body})
            for kind, body in bodies
        )
    )

    assert [met(each) for each in answers if each.status_code != 201] == [("organization", "workloads")] * 5
    assert used(api).items() >= {"workloads": 4, "cpu": 0.4, "memory_mib": 2048}.items()


@pytest.mark.parametrize("quota", [{"workloads": 1}, {"cpu": 0.1}, {"memory_mib": 1000}])
def test_a_wake_counts_and_a_sleeping_environment_does_not(api, quota):
    limit(api, **quota)
    (first := api.environment()).do("suspend")
    second = api.environment()
    assert met(api.post(f"{first.path}:wake")) == ("project", *quota)
    api.environment(project=api.create("projects", name="other")["id"])
    second.delete()
    assert first.do("wake")["status"] == "starting"


def test_spares_count_and_stay_within_the_quota(runtime, api, staff, organization):
    limit(staff, f"organizations/{organization.pk}", workloads=2)
    template = api.template(pool_size=50)["name"]
    runtime.fill_pools(2)
    assert api.read(f"organizations/{organization.pk}/quota")["used"]["workloads"] == 2
    api.session(template=template)
    with later(600):
        reconcile_pools()
    assert Spare.objects.count() == 1


def test_storage_counts_volumes_output_workspaces_and_snapshots(runtime, api, monkeypatch):
    monkeypatch.setattr(quotas, "STORAGE_CHECK_HOLDS_S", 0)
    limit(api, storage_gib=2)
    api.volume(size_gib=1)
    assert met(api.post("volumes", json={"size_gib": 2})) == ("project", "storage_gib")

    def extra_mib():
        return round((used(api)["storage_gib"] - 1) * 1024)

    environment = runtime.settle(api.environment(), "active")
    runtime.output(environment, "head -c 4194304 /dev/urandom >data; head -c 2097152 /dev/zero")
    assert extra_mib() == 2 + 1, "A workspace counts as 1 MiB at least"
    eventually(lambda: disk_usage.measure_all(row_of(environment).created_at, "test") and extra_mib() == 6)
    assert round(environment["workspace_bytes"] / 2**20) == 4
    assert environment["workspace_limit_bytes"] == 256 * 2**20
    snapshot = environment.do("snapshot", 201)
    eventually(
        lambda: (
            reconcile(environment)
            or run_due("snapshot")
            or api.read(f"snapshots/{snapshot['id']}")["state"] == "ready"
        )
    )
    assert extra_mib() == 10

    limit(api, storage_gib=1)
    for path, body in [
        (f"{environment.path}:snapshot", {}),
        (f"{environment.path}/runs", {"command": "true"}),
    ]:
        assert met(api.post(path, json=body)) == ("project", "storage_gib")
    assert api.post("/runs:prune", json={"before": 4e9}).status_code == 200
    assert extra_mib() == 8


def test_an_environment_whose_workspace_outgrows_its_tier_is_stopped_and_keeps_its_files(runtime, api):
    environment = runtime.settle(api.environment(), "active")
    environment.start("echo kept >note; head -c 300000000 /dev/zero >big")
    run = row_of(environment)

    def is_failed():
        with later(10):
            run_due("run")
        disk_usage.measure_all(run.created_at, "test"), reconcile(environment)
        return environment["status"] == "failed"

    eventually(is_failed, 90)
    assert "more disk than its tier" in str(environment.trace())


def test_an_environment_that_never_becomes_ready_fails_however_much_it_is_used(runtime, api, settings):
    environment = api.environment({"command": "sleep 1000"}, app_ttl_s="1d", agent_ttl_s="1d")
    runtime.reconcile_until(environment, lambda: runtime.pod(environment).is_running)
    with later(3600):
        environment.do("keep-alive")
        runtime.reconcile_until(environment, lambda: environment["status"] == "failed")
    assert "did not become ready" in Environment.objects.get().reason
    runtime.reconcile_until(environment, lambda: not runtime.pod(environment))


def test_only_owners_change_limits_and_each_change_is_recorded(api, staff, organization):
    member, project = add_person(api, "ann"), organization.projects.get()
    for body in (
        {"spend_cap": None},
        {"quota": {"cpu": 1}},
        {"max_sessions": 1},
        {"max_instances_per_team": 1},
    ):
        assert member.patch("projects/default", json=body).status_code == 403
        assert api.with_new_key(project="default").patch("projects/default", json=body).status_code == 403
    assert member.post("projects", json={"name": "a", "spend_cap": "1"}).status_code == 403
    assert post_action(console_of(member), project, "set_limits", spend_cap="").status_code == 403
    assert api.patch(f"organizations/{organization.pk}", json={"quota": None}).status_code == 403
    for bad in ({"cpu": -1}, {"cpus": 1}, {"workloads": 1.5}, "many"):
        assert api.patch("projects/default", json={"quota": bad}).status_code == 400

    api.patch("projects/default", json={"spend_cap": "5", "quota": {"cpu": 2}})
    post_action(owner := console_of(add_person(api, "bob", "owner")), project, "set_limits", spend_cap="7")

    later_change, first = (each["data"] for each in api.all("events", audit=True))
    assert (first["actor"], first["changes"]["quota"]) == (
        f"key:{api.key_id}",
        {"from": {}, "to": {"cpu": 2}},
    )
    assert (later_change["actor"], later_change["changes"]["spend_cap"]) == (
        f"user:{owner.user}",
        {"from": "5.00", "to": "7.00"},
    )
