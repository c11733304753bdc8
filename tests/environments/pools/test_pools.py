"""Tests of warm pools on real pods. The tests run each reconcile themselves."""

import time
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import httpx
import psycopg
import pytest
from django.db import connection

from environments.controller import pod_actions
from environments.kinds.challenges.models import Instance
from environments.pools import lifecycle, reconciler
from environments.pools.models import Pool, Spare, spares
from environments.runtime import current
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.db.ids import new_id
from kimo.core.models import Counter
from tests.support.api import LOOPBACK_OPTIONS, Environment, expect
from tests.support.needs import on_kubernetes, on_local
from tests.support.runtimes import reconcile_pools, run_due
from tests.support.waiting import eventually, later, run_concurrently

both_kinds = pytest.mark.parametrize("kind", ["environments", "instances"])


def start(api, kind, **body):
    return (
        api.environment(template="a", **body)
        if kind == "environments"
        else api.instance(template="a", **body)
    )


def call(pod, path="/"):
    return httpx.get(f"http://{pod.ip}:{pod.ports['web']}{path}", **LOOPBACK_OPTIONS)


def pod_of(spare_id):
    (pod,) = current.workloads().list(spare_id)
    return pod


def test_a_new_project_claims_its_first_environment_in_one_transition(api, runtime):
    template = api.template(name="a", pool_size=1, pool_for="environments")
    (spare,) = runtime.fill_pools(1)
    assert api.read(f"templates/{template['id']}")["spares"] == 1
    before = pod_of(spare)
    project = api.create("projects", name="shop", template="a")
    environment = Environment(api, api.all("environments", project="shop")[0])
    assert (environment.id, environment["start"], environment.states()) == (spare, "warm", ["active"])
    assert environment["keep_alive"]["app_s"] > 0
    runtime.settle(environment, "active")
    assert [(pod["uid"], pod["project"]) for pod in environment.pods()] == [(before.uid, project["id"])]
    httpx.put(environment.do("ensure")["upstream"] + "/file?name=kept", content=b"yes", **LOOPBACK_OPTIONS)
    environment.do("restart")
    assert call(runtime.pod(runtime.settle(environment, "active")), "/file?name=kept").text == "yes"
    assert runtime.fill_pools(1) != {spare}


def test_a_claimed_instance_records_every_phase_and_has_its_spares_flag_and_port(api, runtime):
    api.template(name="a", pool_size=1, pool_for="instances", ports=[{"port": 9000, "protocol": "tcp"}])
    (spare,) = runtime.fill_pools(1)
    uid = pod_of(spare).uid
    with later(600):
        instance = api.instance(template="a")
        assert (instance.id, instance["start"], instance.states()) == (
            spare,
            "warm",
            ["Pending", "Creating", "Running"],
        )
        assert instance["started_at"] >= instance["created_at"], "Its time as a spare does not count"
    assert (
        httpx.get(f"http://{instance['endpoint']}", **LOOPBACK_OPTIONS).json()["env"]["FLAG"]
        == instance["flag"]
    )
    assert [(pod["uid"], pod["project"]) for pod in runtime.settle(instance, "Running").pods()] == [
        (uid, instance["project"])
    ]
    instance.do("restart")
    assert runtime.settle(instance, "Running").pods()[0]["project"] == instance["project"]
    instance.delete()
    runtime.settle(instance, "Deleted")
    assert spare not in runtime.fill_pools(1), "A claimed spare never goes back"


@both_kinds
def test_concurrent_callers_never_get_the_same_spare(api, runtime, kind):
    api.template(name="a", pool_size=3, pool_for=kind)
    ready = runtime.fill_pools(3)
    bodies = [{"team": str(n)} if kind == "instances" else {} for n in range(8)]
    made = run_concurrently(*(lambda body=body: start(api, kind, **body) for body in bodies))
    assert sorted(each.id for each in made if each["start"] == "warm") == sorted(ready)
    assert len({each.id for each in made}) == 8


@on_local
def test_an_incompatible_request_starts_cold_and_a_rejected_request_uses_no_spare(api, runtime):
    api.template(name="a", pool_size=1, pool_for="environments")
    ready = runtime.fill_pools(1)
    cold = [api.environment(template="a", name="taken", env={"A": "1"}), api.instance(template="a")]
    cold.append(api.environment(template="a", secret_env={"A": "1"}))
    assert [each["start"] for each in cold] == ["cold"] * 3
    expect(api.post("environments", json={"template": "a", "name": "taken"}), 400)
    assert {api.environment(template="a", host="chosen").id} == ready


@on_local
def test_with_the_runtime_down_a_start_is_cold_and_the_spare_is_kept(api, runtime, monkeypatch):
    def down(*_):
        raise RuntimeUnavailable("down")

    api.template(name="a", pool_size=1, pool_for="instances")
    ready = runtime.fill_pools(1)
    with monkeypatch.context() as patch:
        patch.setattr(current.workloads(), "list", down)
        assert api.instance(template="a")["start"] == "cold"
    assert {api.instance(template="a", team="beta").id} == ready


@both_kinds
def test_a_spare_that_is_deleted_or_crashes_is_never_handed_out(api, runtime, kind):
    api.template(name="a", pool_size=2, pool_for=kind)
    deleted, crashed = lost = runtime.fill_pools(2)
    current.workloads().delete(pod_of(deleted))
    with suppress(httpx.TransportError):
        call(pod_of(crashed), "/exit")
    eventually(lambda: pod_of(crashed).restarts and pod_of(crashed).serving)
    assert start(api, kind)["start"] == "cold", "No watcher needs to have reported the loss"
    assert not runtime.fill_pools(2) & lost
    for spare in lost:
        eventually(lambda spare=spare: not runtime.leftovers(spare))
        assert not runtime.store or not (runtime.store / "v1" / spare).exists()


def test_a_new_version_leaves_instances_alone_and_replaces_the_spares(api, runtime):
    old = api.template(name="a", pool_size=1, pool_for="instances", env={"VERSION": "1"})
    runtime.fill_pools(1)
    running = [api.instance(template="a", team=str(team)) for team in range(10)]
    for instance in running:
        runtime.reconcile_until(instance, lambda: True)
    pods = [runtime.pod(runtime.settle(instance, "Running")).uid for instance in running]
    (old_spare,) = runtime.fill_pools(1)
    api.template(name="a", pool_size=1, pool_for="instances", env={"VERSION": "2"})
    assert api.instance(template=f"a@{old['digest']}", team="pinned")["start"] == "cold"
    (new_spare,) = runtime.fill_pools(1)
    assert api.instance(template="a", team="new").id == new_spare
    assert call(pod_of(new_spare)).json()["env"]["VERSION"] == "2"
    assert [runtime.pod(runtime.settle(instance, "Running")).uid for instance in running] == pods
    running[0].do("restart")
    assert call(runtime.pod(runtime.settle(running[0], "Running"))).json()["env"]["VERSION"] == "1"
    eventually(lambda: not runtime.leftovers(old_spare))
    reconcile_pools()  # A pool is deleted in the reconcile after the one that deletes its last spare.
    assert not Pool.objects.filter(template=old["id"]).exists()


@on_local
def test_a_spare_that_is_claimed_during_its_reconcile_keeps_its_pod(api, runtime):
    api.template(name="a", pool_size=1, pool_for="instances")
    runtime.fill_pools(1)
    stale, instance = spares().get(), api.instance(template="a")
    instance.do("restart")
    uid = runtime.pod(runtime.settle(instance, "Running")).uid
    reconciler._reconcile_spare(stale)
    assert [(pod["uid"], pod["ready"]) for pod in instance.pods()] == [(uid, True)]


def test_the_sweep_leaves_spares_alone_and_finds_a_lost_one(api, runtime, sweep, other_org_api):
    api.template(name="a", pool_size=2, pool_for="environments")
    stays, lost = runtime.fill_pools(2)
    uid = pod_of(stays).uid
    assert (len(api.all("pods")), other_org_api.all("pods")) == (2, [])
    current.workloads().delete(pod_of(lost), force=True)
    eventually(lambda: sweep() and not Spare.objects.filter(pk=lost).exists())
    assert (pod_of(stays).uid, pod_of(stays).serving) == (uid, True)


@on_local
def test_a_pool_whose_spares_cannot_start_reports_why_and_backs_off(api, runtime):
    template = api.template(pool_size=3, pool_for="instances", command="exit 4")
    eventually(lambda: reconcile_pools() or sum(pod.crash_looping for pod in current.workloads().list()) == 3)
    with later(61):
        eventually(lambda: reconcile_pools() or not Spare.objects.exists())
        assert "exited with code 4" in api.read(f"templates/{template['id']}")["pool_problem"]
    with later(61 + 300):
        run_due("pool")
    assert Spare.objects.count() == 1


@on_local
def test_a_pool_whose_spares_crash_backs_off_until_a_spare_stays_up(api, runtime):
    path = f"templates/{api.template(pool_size=2, pool_for='instances')['id']}"
    for spare in runtime.fill_pools(2):
        with suppress(httpx.TransportError):
            call(pod_of(spare), "/exit")
        eventually(lambda spare=spare: pod_of(spare).restarts)
    reconcile_pools()
    assert (Pool.objects.get().failures, "did not stay up" in api.read(path)["pool_problem"]) == (1, True)
    with later(6):
        eventually(lambda: reconcile_pools() or api.read(path)["spares"] == 2)
    assert api.read(path)["pool_problem"]
    with later(120):
        reconcile_pools()
    assert not api.read(path)["pool_problem"]


@on_local
@pytest.mark.parametrize(
    "change", [{"SECRET_KEY": "another"}, {"ALLOWED_CAPABILITIES": ()}], ids=["key", "grants"]
)
def test_a_spare_from_before_a_change_of_settings_is_not_handed_out(api, runtime, settings, change):
    settings.ALLOWED_CAPABILITIES = ("CHOWN",)
    api.template(name="a", pool_size=1, pool_for="instances", capabilities=["CHOWN"])
    runtime.fill_pools(1)
    for name, value in change.items():
        setattr(settings, name, value)
    assert (api.instance(template="a")["start"], Spare.objects.get().state) == ("cold", "dropped")


@on_local
def test_a_claim_in_the_instant_of_closing_is_refused_and_undone(api, runtime, monkeypatch):
    api.template(name="a", pool_size=1, pool_for="instances")
    ready, verify_spare = runtime.fill_pools(1), lifecycle._verify_spare
    api.patch("projects/default", json={"closes_at": time.time() + 600})
    with later(0) as clock:
        monkeypatch.setattr(lifecycle, "_verify_spare", lambda *args: clock.shift(601) or verify_spare(*args))
        expect(api.post("instances", json={"template": "a", "team": "alpha"}), 403)
    assert (runtime.fill_pools(1), Counter.objects.exclude(pk__startswith="quota/").count()) == (ready, 0)


def test_spares_that_cannot_be_deleted_do_not_accumulate(api):
    api.template(pool_size=2, pool_for="environments")
    for _ in range(10):
        run_due("pool")
        Spare.objects.update(state="dropped")
    assert Spare.objects.count() == 5


def test_concurrent_refills_keep_to_the_pool_size_and_yield_to_cold_starts(api, monkeypatch):
    api.template(name="a", pool_size=5, pool_for="instances")
    api.instance(template="a")
    run_due("pool"), run_due("pool")
    assert Spare.objects.count() == 1
    Instance.objects.update(state="Running")
    monkeypatch.setattr(lifecycle, "new_id", lambda prefix: time.sleep(0.1) or new_id(prefix))
    assert run_concurrently(*[lambda: run_due("pool")] * 8) == [None] * 8
    assert Spare.objects.count() == 5


@on_local
def test_a_spare_whose_row_is_locked_is_still_claimed(api, runtime, monkeypatch):
    name = api.create("templates", name="a", pool_size=1)["name"]
    runtime.fill_pools(1)
    with psycopg.connect(**connection.get_connection_params()) as reconciler:
        reconciler.execute("UPDATE pools_spare SET due_at = NULL")
        monkeypatch.setattr(lifecycle, "time", SimpleNamespace(sleep=lambda _: reconciler.commit()))
        assert api.session(template=name)["start"] == "warm"


@on_kubernetes
def test_a_spare_keeps_nothing_of_a_seed_pod_that_was_lost_after_its_success(api, runtime):
    def reconcile_without_clean_up():
        with patch.object(pod_actions, "delete_and_release"):  # As if the process were killed just before it.
            reconcile_pools()
        return Spare.objects.filter(is_seeded=True).first()

    api.template(name="a", pool_size=1, pool_for="environments")
    spare = eventually(reconcile_without_clean_up)
    runtime.lose_pod(spare, "seed")

    assert runtime.fill_pools(1) == {spare.pk}
    assert [ref.role for ref in current.workloads().list_attachments(spare.pk)] == ["main"]
