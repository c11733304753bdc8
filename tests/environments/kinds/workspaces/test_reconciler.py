"""Tests of each step of an environment's lifecycle on real pods. The tests run each reconcile themselves."""

import threading

import pytest

from environments.kinds.workspaces import busy, jobs, reconciler, timers
from environments.kinds.workspaces.decisions import next_step
from environments.kinds.workspaces.models import Environment
from environments.kinds.workspaces.pods import environment_spec
from environments.kinds.workspaces.reconciler import reconcile
from environments.runtime import current
from environments.runtime.spec import Owner
from kimo.core import redis
from kimo.core.db.ids import new_id
from kimo.core.scheduling import controllers, scheduler
from projects.models import Project
from tests.environments.kinds.workspaces.conftest import call
from tests.support.api import status_and_code
from tests.support.needs import on_kubernetes
from tests.support.runtimes import row_of
from tests.support.waiting import eventually, later, run_concurrently

CRASHES = {"command": ["sh", "-c", 'echo "no config for $TOKEN"; exit 1']}
NEVER_READY = {"command": ["sleep", "600"]}


def expire_timers(environment, *activities):
    redis.client().delete(*(timers.PREFIXES[each] + environment.id for each in activities or timers.PREFIXES))


def test_ensure_returns_503_until_there_is_an_upstream(api, runtime):
    environment = api.environment(env={"A": "1"}, secret_env={"B": "2"})
    response = api.post(f"{environment.path}:ensure")
    assert (*status_and_code(response), response.headers["Retry-After"]) == (503, "not_ready", "1")
    response = eventually(lambda: api.get(f"{environment.path}:ensure").raise_for_status())
    assert response.headers["Kimo-Upstream"] == response.json()["upstream"]
    answer = call(environment).json()
    assert (answer["env"]["A"], answer["env"]["B"], answer["env"]["PORT_WEB"]) == (
        "1",
        "2",
        answer["env"]["PORT"],
    )
    assert api.read(f"{environment.path}/logs") == {"logs": f"Listening as {answer['boot']}\n"}


def test_changes_apply_from_the_next_start_and_files_stay(active, runtime):
    call(active, "/file?name=kept", "PUT", content=b"yes")
    active.patch(env={"A": "new"}, secret_env={"B": "new"})
    assert "A" not in call(runtime.settle(active, "active")).json()["env"]
    active.do("restart")
    env = call(runtime.settle(active, "active")).json()["env"]
    assert (env["A"], env["B"], call(active, "/file?name=kept").text) == ("new", "new", "yes")


def test_only_a_pod_of_this_generation_activates(active, runtime):
    old = runtime.pod(active)
    active.do("suspend"), active.do("wake")
    reconcile(active.id, "test")
    assert active["status"] == "starting"
    runtime.settle(active, "active")
    assert runtime.pod(active).ref.generation == old.ref.generation + 1


def test_a_reconcile_that_comes_late_leaves_the_next_pod(active, runtime, monkeypatch):
    """The reconcile read the row as suspended, and lists the pods only after a wake has finished."""
    active.do("suspend")
    workloads = current.workloads()

    def racing_call(owner_id):
        monkeypatch.undo()
        active.do("wake")
        runtime.settle(active, "active")
        return workloads.list(owner_id)

    monkeypatch.setattr(workloads, "list", racing_call)
    reconcile(active.id, "test")
    assert runtime.pod(active).serving


@on_kubernetes  # A kubelet makes the folder that a pod mounts. The local node does not.
def test_a_removal_from_before_a_late_pod_does_not_count(active, runtime):
    """One reconcile has seen the removal succeed, and writes that only after the late pod has gone."""
    late = environment_spec(row_of(active))
    active.delete()
    runtime.reconcile_until(active, lambda: runtime.pod(active, "remove"))
    eventually(lambda: runtime.pod(active, "remove").ended)
    seen = row_of(active), current.workloads().list(active.id)
    current.workloads().create(late)
    eventually(lambda: runtime.revisions(active) in (["1"], None))
    reconcile(active.id, "test")
    eventually(lambda: not runtime.pod(active))
    jobs.record_outcome(*seen, "test")
    assert not runtime.revisions(runtime.settle(active, "deleted"))


def test_a_stale_pod_list_is_not_mistaken_for_a_lost_pod(active, runtime, monkeypatch):
    """The reconcile listed the old pod, and reads the row again only after the restart has finished."""
    active.do("restart")
    workloads = current.workloads()

    def racing_call(owner_id):
        monkeypatch.undo()
        stale = workloads.list(owner_id)
        runtime.settle(active, "active")
        return stale

    monkeypatch.setattr(workloads, "list", racing_call)
    reconcile(active.id, "test")
    assert active.states() == ["starting", "active", "starting", "active"]


def test_failure_repairs_the_cache_or_replaces_the_pod(active, runtime):
    upstream = active.do("ensure")["upstream"]
    Environment.objects.update(pod_ip="127.0.0.9")
    assert active.do("failure")["upstream"] == upstream
    Environment.objects.update(pod_ip="")
    assert active.do("ensure")["upstream"] == upstream
    runtime.lose_pod(active)
    active.do("failure", 503)
    assert runtime.settle(active, "active").states() == ["starting", "active", "starting", "active"]


def test_recovery_extends_no_timer(active, runtime):
    expire_timers(active, "agent")
    redis.client().expire(timers.PREFIXES["app"] + active.id, 100)
    runtime.lose_pod(active)
    left = runtime.settle(active, "active")["keep_alive"]
    assert left["agent_s"] == 0 < left["app_s"] <= 100


def test_with_both_timers_lapsed_a_lost_pod_is_not_replaced(active, runtime):
    runtime.lose_pod(active)
    expire_timers(active)
    assert runtime.settle(active, "suspended").states() == ["starting", "active", "suspended"]


def test_a_disable_that_lands_during_recovery_wins(active, runtime, monkeypatch):
    runtime.lose_pod(active)
    monkeypatch.setattr(
        reconciler, "last_log_lines", lambda *_: Project.objects.update(state="disabled") and ""
    )
    reconcile(active.id, "test")
    assert (active.states(), runtime.pod(active)) == (["starting", "active"], None)


def test_an_environment_is_suspended_only_when_both_timers_have_expired(active, runtime):
    expire_timers(active, "app")
    runtime.settle(active, "active")
    expire_timers(active, "agent")
    runtime.settle(active, "suspended")
    assert not runtime.pod(active)


def test_activity_just_before_the_transition_prevents_a_suspend(active, monkeypatch):
    def racing_call(*args, **kwargs):
        active.do("ensure")
        return next_step(*args, **kwargs)

    expire_timers(active)
    monkeypatch.setattr(reconciler, "next_step", racing_call)
    reconcile(active.id, "test")
    assert active["status"] == "active"


def test_activity_during_a_suspend_is_not_sent_to_the_old_pod(api, active, monkeypatch):
    has_decided, transition_to = threading.Event(), Environment.transition_to

    def slow_transition(*args, **kwargs):
        has_decided.set()
        eventually(lambda: redis.client().exists(timers.PREFIXES["app"] + active.id))
        return transition_to(*args, **kwargs)

    expire_timers(active)
    monkeypatch.setattr(busy, "is_busy", lambda *_: False)
    monkeypatch.setattr(Environment, "transition_to", slow_transition)
    _, answer = run_concurrently(
        lambda: controllers.reconcile("environment", active.id),
        lambda: has_decided.wait(30) and api.post(f"{active.path}:ensure"),
    )
    assert status_and_code(answer) == (503, "not_ready")
    assert active.states() == ["starting", "active", "suspended", "starting"]


def test_a_lowered_ttl_holds_against_a_gateway_that_still_had_the_old_one(active):
    active.patch(app_ttl_s=30)
    timers.extend([(active.id, "app", 900)])
    reconcile(active.id, "test")
    assert 0 < active["keep_alive"]["app_s"] <= 30


def test_an_emptied_redis_gives_fresh_timers(active, runtime):
    redis.client().flushall()
    assert min(runtime.settle(active, "active")["keep_alive"].values()) > 890


def test_an_idle_start_is_suspended_at_the_start_deadline(api, runtime):
    environment = api.environment(NEVER_READY)
    runtime.reconcile_until(environment, lambda: "readiness" in environment["reason"])
    expire_timers(environment)
    with later(11):
        reconcile(environment.id, "test")
    assert environment["status"] == "starting"
    with later(301):
        reconcile(environment.id, "test")
    assert "before it became ready" in runtime.settle(environment, "suspended")["reason"]


def test_a_crash_loop_is_named_and_after_a_minute_replaced(api, runtime):
    environment = api.environment(CRASHES, secret_env={"TOKEN": "hush-hush"})
    runtime.reconcile_until(environment, lambda: "CrashLoopBackOff" in environment["reason"])
    assert "exited with code 1" in environment["reason"]
    assert environment["last_logs"] == "no config for [secret]\n"
    first = runtime.pod(environment)
    with later(61):
        runtime.reconcile_until(environment, lambda: environment["generation"] == 2)
    runtime.reconcile_until(environment, lambda: runtime.pod(environment).uid != first.uid)
    assert environment.states() == ["starting"]


def test_an_active_environment_that_runs_out_of_memory_starts_again(api, runtime):
    greedy = "import time; time.sleep(2); held = b'x' * 120 * 2**20; time.sleep(20)"
    environment = api.environment({"command": ["python3", "-S", "-c", greedy], "ports": [], "tier": 4})
    runtime.reconcile_until(environment, lambda: len(environment.trace()) > 2)
    assert environment.states()[:3] == ["starting", "active", "starting"]
    assert "out of memory" in environment.trace()[2]["reason"]


def test_delete_leaves_no_pod_and_no_file(active, runtime):
    active.delete()
    runtime.settle(active, "deleted")
    assert current.workloads().list() == []
    assert runtime.revisions(active) in ([], None)


@on_kubernetes
def test_a_helper_that_comes_after_its_owners_row_has_gone_leaves_nothing(runtime):
    """This happens to the helper pod of a discarded spare."""
    owner = Owner(Environment.kind, new_id(Environment.id_prefix), "")
    current.workloads().create(current.storage().remove(owner))
    assert {each["kind"] for each in runtime.leftovers(owner.id)} >= {"NetworkPolicy"}
    eventually(lambda: reconcile(owner.id, "test") or not runtime.leftovers(owner.id), 10)


@on_kubernetes
@pytest.mark.parametrize("end", ["suspended", "deleted"])
def test_a_partly_created_helper_pod_leaves_nothing(api, runtime, end):
    environment = api.environment()
    current.workloads()._apply_policy_and_secrets(jobs.next_job(row_of(environment), []))
    assert {each["kind"] for each in runtime.leftovers(environment.id)} == {"NetworkPolicy", "Secret"}
    environment.delete() if end == "deleted" else environment.do("suspend")
    runtime.settle(environment, end)
    eventually(lambda: not runtime.leftovers(environment.id))


def test_the_sweep_repairs_drift_that_no_event_reported(api, runtime, sweep):
    api.create("projects", name="other")
    lost, idle, orphan, asleep = (api.environment() for _ in range(4))
    disabled = api.environment(project="other")
    for environment in (lost, idle, orphan, asleep, disabled):
        runtime.settle(environment, "active")
    unstarted = api.environment()
    runtime.lose_pod(lost)
    expire_timers(idle)
    Environment.objects.filter(pk=orphan.id).delete()
    Environment.objects.filter(pk=asleep.id).update(state="suspended", pod_ip="")
    Project.objects.filter(name="other").update(state="disabled")
    expected = {lost: "active", unstarted: "active", idle: "suspended", disabled: "suspended"}

    def has_converged():
        sweep()
        assert {each: each["status"] for each in expected} == expected
        assert {pod.ref.owner.id for pod in current.workloads().list()} == {lost.id, unstarted.id}
        return orphan.id not in {ref.owner.id for ref in current.workloads().list_attachments()}

    eventually(has_converged)
    assert lost.states() == ["starting", "active", "starting", "active"]


def test_the_tick_takes_over_when_a_task_is_lost(api, monkeypatch):
    environment, queued = api.environment(), []
    monkeypatch.setattr(scheduler, "enqueue_reconcile", lambda kind, id: queued.append(id))
    redis.client().set("kimo:heartbeat:watch", 1)
    scheduler.tick()
    assert queued == []
    with later(4):
        scheduler.tick(), scheduler.tick()
    assert queued == [environment.id]
    redis.client().delete("kimo:heartbeat:watch")
    scheduler.tick()
    assert queued == [environment.id] * 2, "With the watch down, starts are polled"


def test_a_replaced_secret_stays_masked_for_as_long_as_a_pod_has_it(api, runtime):
    definition = {"command": 'echo "token $TOKEN"; exec python3 app.py'}
    environment = runtime.settle(api.environment(definition, secret_env={"TOKEN": "first-value"}), "active")

    environment.patch(secret_env={"TOKEN": "second-value"}), environment.patch(secret_env={"TOKEN": "third"})

    assert "token [secret]" in api.read(f"{environment.path}/logs")["logs"]
    environment.do("restart"), runtime.settle(environment, "active")
    assert row_of(environment).secrets == ["third"]
