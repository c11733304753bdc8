"""Runs, files and terminals in instances. The tests run each reconcile themselves."""

from datetime import timedelta

import pytest
from django.utils import timezone
from msgspec.structs import replace

from environments.controller import guests
from environments.guest import bundle
from environments.kinds.challenges.models import Instance
from environments.pools.models import Spare
from environments.runs.models import Run
from environments.runs.ops import after_restore
from environments.runtime import current
from environments.workloads import resource_usage
from environments.workloads.resource_usage import ResourceSample
from kimo.ops.restore import Restore
from kimo.ops.retention import delete_old
from tests.environments.kinds.challenges.test_pods import call
from tests.support.api import Api, expect, status_and_code
from tests.support.asgi import AsgiTransport
from tests.support.needs import needs_containers, on_kubernetes, on_local
from tests.support.runtimes import reconcile, row_of
from tests.support.waiting import eventually, later

pytestmark = needs_containers
IDLE = {"command": "exec sleep 600", "ports": []}


@pytest.fixture
def api(api):
    """Yield a client that goes through ASGI, which the routes of files and terminals need."""
    with AsgiTransport() as transport:
        yield Api(api.origin, api.key, transport)


def start_sleeper(runtime, instance):
    """Start a long run, and return it once the guest has its process."""
    run = instance.start("sleep 100")
    eventually(lambda: reconcile(instance) or reconcile(run) or not row_of(run).sealed_input)
    assert run["state"] == "running"
    return run


def ending(run):
    """Return how the run has ended, once nothing is left to do for it."""
    eventually(lambda: reconcile(run) or row_of(run).due_at is None)
    return run["state"], run["reason"], run["detail"]


def test_an_unhealthy_instance_from_a_pool_takes_runs_files_and_terminals(api, runtime):
    health = {"readiness": {"path": "/health"}, "unhealthy_threshold": 1}
    template = api.template(pool_size=1, pool_for="instances", **health)
    runtime.fill_pools(1)
    instance = runtime.settle(api.instance(template=template["name"]), "Running")
    expires_at, variables = instance["expires_at"], call(instance).json()["env"]
    assert (instance["start"], [name for name in variables if "GUEST" in name or "DEBUG" in name]) == (
        "warm",
        [],
    )
    if runtime.name == "kubernetes":  # Until the kubelet confirms it, an early pass would hide the failure.
        runtime.namespace.kubectl("wait", "pod", f"-lkimo.dev/owner={instance.id}", "--for=condition=Ready")
    call(instance, "/unhealthy?seconds=600")
    runtime.reconcile_until(instance, lambda: instance["phase"] == "Unhealthy")

    assert runtime.output(instance, 'echo "$FLAG $PATH"') == f"{instance['flag']} {variables['PATH']}\n"
    expect(api.put(f"instances/{instance['name']}/files/patch.txt", content=b"fixed"), 200)
    terminal = api.create(f"{instance.path}/terminals", command="cat patch.txt app.py")
    eventually(lambda: api.get(f"{instance.path}/terminals/{terminal['id']}/output").text.startswith("fixed"))
    assert api.get(instance.file("patch.txt")).content == b"fixed"
    (run,) = api.all("runs", instance=instance.id)
    assert (run["instance"], run["session"], run["environment"]) == (instance.id, None, None)
    assert (instance["phase"], instance["expires_at"]) == ("Unhealthy", expires_at)


def test_a_challenge_has_no_guest_interpreter_or_capability_until_an_organiser_asks(api, runtime):
    look = "ls -A /kimo/debug /kimo/guest 2>/dev/null; grep -l 'kimo[_]guest' /proc/[0-9]*/cmdline; "
    look += "touch /kimo/debug/x 2>/dev/null && echo writable; grep CapBnd /proc/self/status"
    instance = runtime.settle(api.instance({"command": f"{look}; exec sleep 600", "ports": []}), "Running")
    assert api.all(f"{instance.path}/terminals") == []
    assert api.get(f"{instance.path}/terminals/ter-none/output").status_code == 404
    logs = eventually(lambda: "CapBnd" in (text := api.read(f"{instance.path}/logs")["logs"]) and text)
    *seen, _, capabilities = logs.split()
    sys_ptrace = 1 << 19
    assert (seen, int(capabilities, 16) & sys_ptrace) == (["/kimo/debug:"], 0)
    reconcile(instance)
    assert (row_of(instance).guest_wanted_since, runtime.pod(instance).debug_containers) == (None, ())


def test_runs_end_with_a_replaced_pod_and_queued_ones_go_to_the_next(api, runtime, monkeypatch):
    monkeypatch.setattr(Instance, "run_slots", 1)
    instance = runtime.settle(api.instance(IDLE), "Running")
    running, queued = start_sleeper(runtime, instance), instance.start("echo next")
    current.workloads().delete(runtime.pod(instance), force=True)
    eventually(lambda: reconcile(instance) or reconcile(queued) or queued["ended_at"])
    assert (queued["stdout"], instance["generation"]) == ("next\n", 1)
    assert ending(running) == ("cancelled", "session_ended", "Its instance lost its pod")

    running = start_sleeper(runtime, instance)
    instance.do("restart")
    assert ending(running) == ("cancelled", "session_ended", "Its instance was restarted")
    runtime.reconcile_until(instance, lambda: not instance["restarting"])
    assert (row_of(instance).guest_contact, runtime.pod(instance).debug_containers) == (None, ())


@on_local
def test_a_run_ends_with_a_restarted_container_and_with_its_instance(api, runtime):
    command = "until rm crash 2>/dev/null; do sleep 0.1; done; exit 1"
    instance = runtime.settle(api.instance({"command": command, "ports": []}), "Running")
    run = start_sleeper(runtime, instance)
    instance.start("touch crash")
    eventually(lambda: reconcile(run) or reconcile(instance) or run["ended_at"])
    assert (run["state"], run["reason"]) in [("failed", "guest_panic"), ("cancelled", "session_ended")]

    run = start_sleeper(runtime, instance)
    assert len(runtime.pod(instance).debug_containers) == 1, "The bundle outlasts the container"
    instance.delete()
    assert ending(run)[:2] == ("cancelled", "session_ended")
    refused = api.post(f"{instance.path}/runs", json={"command": "true"})
    assert status_and_code(refused) == (409, "invalid_state_transition")


@on_local
def test_a_queued_run_is_cancelled_if_its_instance_stays_without_a_pod(api, staff, runtime):
    instance, node = runtime.settle(api.instance(IDLE), "Running"), current.nodes().list()[0]
    current.nodes().cordon(node, cordoned=True)
    try:
        current.workloads().delete(runtime.pod(instance), force=True)
        runtime.reconcile_until(instance, lambda: "cordoned" in instance["reason"])
        run = instance.start("true")
        reconcile(instance)
        assert run["state"] == "queued"
        with later(91):
            reconcile(instance)
    finally:
        current.nodes().cordon(node, cordoned=False)
    assert (run["state"], run["reason"], "cordoned" in run["detail"]) == ("cancelled", "guest_panic", True)


@on_local
def test_root_reads_no_dotfiles_from_a_workspace_that_players_may_write(api, runtime, settings):
    settings.ALLOWED_USERS = (0,)
    instance = runtime.settle(api.instance(IDLE | {"user": 0}), "Running")
    assert runtime.output(instance, 'echo "$(id -u) $HOME $PWD"') == "0 /root /workspace\n"


@on_kubernetes
def test_a_run_works_in_an_image_with_no_python(api, runtime, busybox):
    instance = runtime.settle(api.instance(IDLE | {"image": "busybox:1.37"}), "Running")
    assert runtime.output(instance, "command -v python3 || echo none") == "none\n"


@on_local
def test_a_run_works_as_the_challenges_user_while_a_service_keeps_crashing(api, runtime):
    service = {"name": "db", "command": "until test -e crash; do sleep 0.1; done; exit 1"}
    instance = runtime.settle(api.instance(IDLE | {"user": 33, "services": [service]}), "Running")
    survivor = start_sleeper(runtime, instance)
    runtime.output(instance, "touch crash")
    runtime.reconcile_until(instance, lambda: "CrashLoopBackOff" in instance["reason"])
    assert (runtime.output(instance, "id -u"), survivor["state"]) == ("33\n", "running")


def test_pods_of_the_last_release_keep_running_and_its_spares_are_replaced(api, runtime, monkeypatch, sweep):
    with monkeypatch.context() as last_release:
        last_release.setattr(bundle, "allow_guest_on_request", lambda spec: spec)
        instance = runtime.settle(api.instance(IDLE), "Running")
        api.template(pool_size=1, pool_for="instances", **IDLE)
        (old_spare,) = runtime.fill_pools(1)
    uid, run = runtime.pod(instance).uid, instance.start("true")
    eventually(lambda: sweep() and not Spare.objects.filter(pk=old_spare, state="ready").exists())
    reconcile(instance)
    assert (run["state"], run["detail"]) == ("cancelled", guests.MADE_WITHOUT_GUEST)
    assert (runtime.pod(instance).uid, instance.states()[-1]) == (uid, "Running")


@on_kubernetes
def test_a_guest_image_that_cannot_be_pulled_fails_the_run_and_not_the_instance(api, runtime, settings):
    settings.GUEST_IMAGE = "nowhere/nothing"
    instance = runtime.settle(api.instance(IDLE), "Running")
    run = instance.start("true")
    runtime.reconcile_until(instance, lambda: run["ended_at"])
    assert "from KIMO_GUEST_IMAGE. The image cannot be pulled" in run["detail"]
    assert (instance.states()[-1], len(runtime.pod(instance).debug_containers)) == ("Running", 3)


@on_local
def test_a_bundle_that_cannot_be_packed_fails_the_run_with_the_cause(api, runtime, monkeypatch):
    packer, failing = bundle.debug_packer, ("sh", "-c", "echo No room.; exit 1")
    monkeypatch.setattr(bundle, "debug_packer", lambda *args: replace(packer(*args), command=failing))
    instance = runtime.settle(api.instance(IDLE), "Running")
    run = instance.start("true")
    runtime.reconcile_until(instance, lambda: run["ended_at"])
    assert run["detail"] == "The guest cannot be installed from KIMO_GUEST_IMAGE. No room"


@pytest.mark.parametrize(
    ("method", "path"), [("POST", "runs"), ("GET", "runs"), ("GET", "files/flag"), ("POST", "terminals")]
)
def test_a_ctf_platforms_key_cannot_reach_inside_an_instance(api, method, path):
    platform = api.with_new_key(project="default", only="instances")
    instance = platform.instance(template=api.template()["name"])
    assert status_and_code(platform.request(method, f"{instance.path}/{path}", json={})) == (403, "forbidden")


def test_an_instance_has_no_login_and_takes_no_run_once_its_time_is_up(api):
    instance = api.instance()
    assert api.post(f"{instance.path}:login").status_code == 404
    Instance.objects.update(state="Expiring", expires_at=timezone.now() - timedelta(seconds=1))
    assert "time has run out" in api.post(f"{instance.path}/runs", json={"command": "true"}).text


def test_a_restore_cancels_queued_runs_and_retention_removes_runs_before_their_instance(api):
    old = api.instance()
    run = old.start("true")
    after_restore(Restore())
    assert ending(run)[:2] == ("cancelled", "session_ended")
    old.delete()
    api.instance(template=old["template"])  # A seat's newest instance is kept.
    Instance.objects.update(due_at=None)
    with later(89 * 86400):
        Run.objects.update(ended_at=timezone.now())
    with later(91 * 86400):
        delete_old()
        assert (api.get(old.path).status_code, run["state"]) == (200, "cancelled")
    with later(180 * 86400):
        delete_old(), delete_old()
    assert (api.get(old.path).status_code, Run.objects.count()) == (404, 0)


@pytest.mark.parametrize("name", ["disk", "memory"])
def test_a_nearly_full_instance_is_not_entered_and_keeps_its_pod(api, runtime, name):
    instance = runtime.settle(api.instance(IDLE), "Running")
    pod, limits = runtime.pod(instance), resource_usage.get_limits(row_of(instance))
    used = {"disk_bytes": 1, "memory_bytes": 1, f"{name}_bytes": getattr(limits, f"{name}_bytes") - 2**20}
    resource_usage.append_samples({instance.id: ResourceSample(timezone.now(), 0, **used)})

    run = instance.start("true")
    eventually(lambda: reconcile(instance) or reconcile(run) or run["state"] == "cancelled")
    assert f"MiB of {name}, and the instance has less free" in run["detail"]
    assert (runtime.pod(instance).uid, list(runtime.pod(instance).debug_containers)) == (pod.uid, [])

    resource_usage.append_samples({instance.id: ResourceSample(timezone.now(), 0, 1, 1)})
    assert runtime.output(instance, "echo room") == "room\n"
