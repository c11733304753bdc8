"""Tests of each way in which a session ends, from its real cause. The tests run each reconcile themselves."""

import json

from django.conf import settings as django_settings

from environments.kinds.sandboxes.models import Session
from environments.runs.models import Run
from kimo.core.models import Change, Counter
from kimo.core.scheduling.controllers import registry
from kimo.ops.retention import delete_old
from tests.cluster.node.images import BUSYBOX
from tests.support.api import APP, expect, status_and_code
from tests.support.needs import on_kubernetes, on_local
from tests.support.runtimes import reconcile
from tests.support.waiting import later, run_concurrently
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of

# The owner's DELETE and a policy kill by staff discard the files. Every other ending keeps them.
ENDINGS_THAT_DISCARD = ("client_delete", "policy_violation")


def apply_deadlines():
    registry["session"].apply_deadlines("test")


def settle_all(runtime, endings, ran_before_ready=()):
    for session in endings:
        reconcile(session)
    for session, ending in endings.items():
        assert runtime.settle(session, ending[0]).ending() == ending
        assert runtime.leftovers(session.id) == []
        is_deleted = any("client_delete" in change["reason"] for change in session.trace())
        if session in ran_before_ready:
            assert final_snapshot_of(session)["state"] == "ready"
        elif is_deleted or ending[1] in ENDINGS_THAT_DISCARD or not session["started_at"]:
            assert session["final_snapshot_id"] is None
        else:
            assert final_snapshot_files(session) == {"work": b"mine\n"}
    assert not Counter.objects.filter(name__startswith="sessions/", used__gt=0).exists()


def start_all(runtime, *sessions):
    for session in sessions:
        reconcile(session)
    for session in sessions:
        runtime.output(runtime.settle(session, "running"), "echo mine >work")
    return sessions


def test_idle_timeout_max_lifetime_and_pause_limit_end_sessions(api, runtime):
    idle, busy, kept, old, paused, old_and_paused = start_all(
        runtime,
        *(api.session(idle_timeout_s=100) for _ in range(3)),
        api.session(max_lifetime_s=150),
        api.session(idle_timeout_s=100),
        api.session(max_lifetime_s=150),
    )
    run = busy.start("sleep 100")
    paused.do("pause"), old_and_paused.do("pause")
    with later(90):
        kept.do("keep-alive"), api.read(idle.path)
    with later(160):
        apply_deadlines()
        assert [each["state"] for each in (idle, busy, kept, old, paused, old_and_paused)] == [
            *("stopping", "running", "running", "expired", "paused", "stopping")
        ]
        assert old["ended_at"] == old["expires_at"]
        run.delete()
    with later(250):
        assert status_and_code(api.post(f"{kept.path}/runs", json={"command": "true"})) == (
            409,
            "invalid_state_transition",
        )
        apply_deadlines()
        assert busy["state"] == "running"
    with later(3601):
        apply_deadlines()
    endings = dict.fromkeys([idle, busy, kept, paused], ("stopped", "idle_timeout"))
    settle_all(
        runtime, endings | {old: ("expired", "max_lifetime"), old_and_paused: ("stopped", "max_lifetime")}
    )
    assert "paused for an hour" in paused["state_detail"]


def test_delete_terminate_kill_pod_loss_and_project_disable_end_sessions(api, staff, runtime):
    deleted, terminated, killed, lost, disabled = start_all(runtime, *(api.session() for _ in range(5)))
    assert (deleted.delete()["state"], runtime.pod(deleted).ref.owner.project) == (
        "stopping",
        deleted["project"],
    )
    assert status_and_code(api.post(f"{deleted.path}:pause")) == (409, "invalid_state_transition")
    expect(staff.post(f"{terminated.path}:terminate"), 200)
    assert (
        expect(staff.post(f"{killed.path}:kill", json={"reason": "Mining"}), 200)["state_detail"] == "Mining"
    )
    runtime.lose_pod(lost), reconcile(lost)
    disabled.do("pause"), staff.post("projects/default:disable")
    settle_all(
        runtime,
        {
            deleted: ("stopped", "client_delete"),
            terminated: ("stopped", "operator_terminated"),
            killed: ("stopped", "policy_violation"),
            lost: ("failed", "host_failure"),
            disabled: ("stopped", "operator_terminated"),
        },
    )
    assert deleted.states() == ["pending", "provisioning", "running", "stopping", "stopped"]


def test_command_exit_guest_death_spend_cap_and_drain_end_sessions(api, staff, runtime, settings):
    waits = {"command": "until [ -e /tmp/go ]; do sleep 0.1; done; exit 3"}
    may_kill_guest = {"user": 0} if settings.RUNTIME == "local" else {}
    exited, orphaned = start_all(runtime, api.session(waits), api.session(may_kill_guest))
    exited.start("touch /tmp/go"), orphaned.start("kill -9 $PPID")
    runtime.reconcile_until(orphaned, lambda: orphaned["ended_at"] or not orphaned.start("true"))
    settle_all(runtime, dict.fromkeys([exited, orphaned], ("failed", "guest_panic")))

    (capped,) = start_all(runtime, api.session())
    expect(staff.patch("projects/default", json={"spend_cap": "0"}), 200)
    settle_all(runtime, {capped: ("stopped", "spend_cap")})
    expect(staff.patch("projects/default", json={"spend_cap": None}), 200)

    (drained,), node = start_all(runtime, api.session()), runtime.node(staff)
    node.do("drain", deadline_s=1)
    try:
        with later(2):
            runtime.reconcile_until(
                node, lambda: reconcile(drained) or apply_deadlines() or drained["ended_at"]
            )
    finally:
        node.do("uncordon"), reconcile(node)
    settle_all(runtime, {drained: ("stopped", "host_maintenance")})


def test_a_failed_start_reports_its_reason(api, staff, runtime):
    crashing = api.session(APP | {"command": "echo token is $TOKEN; exit 3"}, secret_env={"TOKEN": "hush"})
    never_ready, huge = api.session(APP | {"command": "sleep 100"}), api.session(tier=3)
    runtime.reconcile_until(huge, lambda: "No node can take" in huge["state_detail"])
    runtime.reconcile_until(never_ready, lambda: "readiness" in never_ready["state_detail"])
    runtime.settle(crashing, "failed")
    assert (crashing["state_detail"], crashing["last_logs"]) == (
        "The command exited with code 3",
        "token is [secret]\n",
    )
    with later(django_settings.START_DEADLINE_S + 1):
        reconcile(never_ready), reconcile(huge)

    runtime.node(staff)
    known_huge = api.session(tier=3)
    assert (known_huge.states(), "smaller tier" in known_huge["state_detail"]) == (
        ["pending", "failed"],
        True,
    )
    endings = dict.fromkeys([huge, known_huge], ("failed", "capacity_unavailable"))
    ran = {crashing: ("failed", "guest_panic"), never_ready: ("failed", "provision_timeout")}
    settle_all(runtime, endings | ran, ran_before_ready=ran)


@on_kubernetes
def test_eviction_a_wrong_image_and_a_stuck_pod_end_sessions(api, runtime):
    wrong = api.session({"image": "nope:1"})
    evicted, stuck = start_all(runtime, api.session(), api.session())
    kubectl, eviction = runtime.namespace.kubectl, {"apiVersion": "policy/v1", "kind": "Eviction"}
    kubectl("patch", "pod", f"kimo-{stuck.id}-0", "-p", '{"metadata": {"finalizers": ["example.com/hold"]}}')
    kubectl(
        "patch", "pod", f"kimo-{evicted.id}-0", "-p", '{"metadata": {"finalizers": ["example.com/hold"]}}'
    )
    address = f"/api/v1/namespaces/{runtime.namespace.name}/pods/kimo-{evicted.id}-0/eviction"
    kubectl(
        "create",
        "--raw",
        address,
        "-f-",
        stdin=json.dumps(eviction | {"metadata": {"name": f"kimo-{evicted.id}-0"}}),
    )
    stuck.delete(), reconcile(stuck), reconcile(evicted)
    with later(65):
        reconcile(stuck)
    for session in (stuck, evicted):
        kubectl(
            "patch", "pod", f"kimo-{session.id}-0", "--type=merge", "-p", '{"metadata": {"finalizers": null}}'
        )
    endings = {evicted: ("stopped", "host_maintenance"), stuck: ("failed", "host_failure")}
    settle_all(runtime, endings | {wrong: ("failed", "guest_panic")})
    assert "image cannot be pulled" in wrong["state_detail"]
    assert stuck.states()[-2:] == ["stopping", "failed"]


@on_kubernetes
def test_a_resume_waits_for_cpu_until_the_start_deadline(api, runtime, settings, stand_in):
    settings.TIERS = [(40, 512, 256)]  # A node has room for one of these.
    first = runtime.session(api)
    first.do("pause"), runtime.settle(first, "paused")
    second = runtime.session(api)
    first.do("resume")
    run = first.start("true")
    reconcile(first), reconcile(run)
    assert (first["state_detail"], run["state"]) == ("Its node has yet to give its CPU back", "queued")

    second.do("pause"), runtime.settle(second, "paused"), runtime.lose_pod(second)
    assert runtime.settle(first, "running")["state_detail"] == "Resumed on request"
    runtime.settle(run, "succeeded")

    first.do("pause"), runtime.settle(first, "paused"), runtime.session(api), first.do("resume")
    with later(django_settings.START_DEADLINE_S + 1):
        reconcile(first)
    assert first.ending() == ("stopping", "capacity_unavailable")


@on_kubernetes
def test_a_pause_that_the_guest_ignores_fails_the_session(api, runtime):
    session = runtime.session(api)
    run = session.start("kill -STOP $PPID; sleep 100")
    runtime.reconcile_until(run, lambda: Session.objects.get().guest_wanted_since)
    assert "cannot pause" in session.do("pause")["state_detail"]
    assert runtime.pod(session).frozen
    with later(95):
        reconcile(session)
    assert session.ending() == ("failed", "guest_panic")


@on_kubernetes
def test_a_guest_that_cannot_be_installed_says_why(api, runtime, settings, busybox):
    settings.GUEST_IMAGE = BUSYBOX
    session = runtime.settle(api.session(), "failed")
    assert (session["state_reason"], "KIMO_GUEST_IMAGE" in session["state_detail"]) == ("guest_panic", True)


@on_kubernetes
def test_a_tier_is_in_the_manifest_and_no_port_is_public(api, runtime):
    session = api.session({"ports": [{"port": 9000, "protocol": "tcp"}]}, tier=2)
    reconcile(session)
    objects = {each["kind"]: each["spec"] for each in runtime.leftovers(session.id)}
    limits = {"cpu": "1", "memory": "2Gi", "ephemeral-storage": "4Gi"}
    assert objects["Pod"]["containers"][0]["resources"] == {"requests": limits, "limits": limits}
    assert all(rule["from"] for rule in objects["NetworkPolicy"]["ingress"])
    assert objects.keys() == {"Pod", "NetworkPolicy"}


def test_a_start_is_warm_only_if_the_request_matches_a_free_spare(api, runtime):
    template = api.template(pool_size=1)["name"]
    (spare,) = runtime.fill_pools(1)
    volume = runtime.settle(api.volume(), "available")
    for body in ({"tier": 4}, {"env": {"A": "1"}}, {"secret_env": {"A": "1"}}, {"volume_id": volume.id}):
        assert api.session(template=template, **body)["start"] == "cold"
    warm, cold = sorted(
        run_concurrently(*[lambda: api.session(template=template)] * 2), key=lambda each: each.id != spare
    )
    assert (warm.id, warm.states(), cold["start"]) == (spare, ["pending", "provisioning", "running"], "cold")
    assert runtime.settle(warm.start("ls"), "succeeded")["stdout"] == "app.py\n"


@on_local
def test_an_unresponsive_guest_ends_its_session(api, runtime):
    session = runtime.session(api, {"user": 0})
    run = session.start("kill -STOP $PPID; sleep 100")
    runtime.reconcile_until(run, lambda: Session.objects.get().guest_wanted_since)
    reconcile(session)
    assert session["state"] == "running"
    with later(95):
        reconcile(session)
    assert (*session.ending(), run["state"]) == ("failed", "guest_panic", "cancelled")


@on_local
def test_ended_sessions_runs_and_output_are_deleted_after_ninety_days(api, runtime):
    session, environment = runtime.session(api), runtime.settle(api.environment(), "active")
    runs = [each.start("head -c 400000 /dev/zero") for each in (session, environment)]
    for run in runs:
        runtime.reconcile_until(environment, lambda run=run: reconcile(run) or run["state"] == "succeeded")
    session.delete(), runtime.settle(session, "stopped")
    stored = django_settings.HOME.path / "objects/runs/v1"
    for days, left in [(89, 2), (91, 0)]:
        with later(days * 86400):
            delete_old()
        assert Run.objects.count() == sum((stored / run.id).exists() for run in runs) == left
    assert status_and_code(api.get(session.path)) == (404, "not_found")
    assert not Change.objects.filter(kind__in=["session", "run"]).exists()
