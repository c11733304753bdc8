"""Tests of the setup and boot steps, and of how versions replace each other. No image tool is needed."""

import pytest

from environments.builds import workspace_steps
from environments.catalog import logs
from environments.pools.models import Spare
from environments.runtime.pod import Phase
from tests.environments.snapshots.folders import stored_objects
from tests.support.api import APP, Snapshot, status_and_code
from tests.support.needs import on_local
from tests.support.runtimes import reconcile, reconcile_pools
from tests.support.waiting import eventually, later


def test_every_kind_starts_with_the_files_that_setup_made(api, runtime):
    definition = {
        "files": APP["files"] | {"input": "given", "gone": ""},
        "setup": "echo working; rm gone; mkdir made; date +%N | cat - input >made/result",
        "command": "cat made/result; ls . made; exec python3 -S app.py",
        "ports": APP["ports"],
        "flag_file": "made/flag",
        "pool_size": 1,
    }
    version = runtime.template(api, **definition)
    assert version["reason"] == "Passed: setup, boot. Skipped: build, resolve, sbom, scan, sign"
    assert "working\n" in version.log()
    runtime.fill_pools(1)
    name = version["name"]
    session = runtime.session(api, template=name)
    result = runtime.output(session, "cat made/result")
    assert (session["start"], result[-5:]) == ("warm", "given")
    instance = runtime.settle(api.instance(template=name), "Running")
    environment = runtime.settle(api.environment(template=name), "active")
    for workload, made in ((instance, "flag\nresult"), (environment, "result")):
        assert api.read(f"{workload.path}/logs")["logs"].startswith(
            f"{result}.:\napp.py\ninput\nmade\n\nmade:\n{made}\n"
        )
    start = Snapshot(api, {"id": version["starting_snapshot_id"]})
    assert runtime.snapshot(session)["parent_id"] == start.id
    assert status_and_code(api.delete(start.path)) == (409, "invalid_state_transition")
    eventually(lambda: not runtime.leftovers(version.id))


@pytest.mark.parametrize(
    ("definition", "reason", "logged"),
    [
        ({"setup": "echo no disk >&2; exit 3"}, "setup failed: It exited with code 3 (no disk)", "no disk"),
        (
            {"setup": "touch a", "command": "echo no config; exit 4"},
            "boot failed: The command exited with code 4 (no config)",
            "no config",
        ),
    ],
    ids=["setup", "boot"],
)
def test_a_version_that_fails_says_why_and_leaves_nothing(
    api, runtime, monkeypatch, definition, reason, logged
):
    monkeypatch.setattr(
        workspace_steps, "MIN_UPTIME_S", 60
    )  # On a busy machine, an exit can be reported late.
    version = runtime.template(api, "failed", **definition)
    assert version["reason"] == f"The step {reason}"
    assert logged in version.log()
    assert reason in api.post("sessions", json={"template": version["name"]}).json()["error"]["message"]
    assert (stored_objects(), api.all("snapshots")) == ({}, [])
    eventually(lambda: not runtime.leftovers(version.id))


@on_local
def test_a_command_that_never_listens_does_not_boot(api, runtime, settings):
    version = api.version(setup="true", command="echo lost; sleep 100", ports=[{"port": 80}])
    runtime.reconcile_until(version, lambda: runtime.pod(version).phase == Phase.RUNNING)
    with later(settings.START_DEADLINE_S + 1):
        assert "does not pass its readiness check" in runtime.settle(version, "failed")["reason"]


@on_local
def test_a_step_whose_pod_is_lost_is_tried_at_most_three_times(api, runtime):
    version = api.version(setup="echo begun; sleep 100")
    for count in (1, 2, 3):
        runtime.reconcile_until(version, lambda count=count: version.log().count("\nbegun") == count)
        runtime.lose_pod(version, "setup")
    assert runtime.settle(version, "failed")["reason"] == "The step setup failed: Its pod was lost 3 times"


@on_local
def test_the_log_is_capped_and_the_cause_is_still_named(api, runtime, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG_BYTES", 10_000)
    version = runtime.template(api, "failed", setup=r"yes | head -c 3000000; printf 'the\0 \377end'; false")
    assert len(version.log()) < 11_000
    assert "is cut off" in version.log()
    assert version["reason"].endswith("(the \ufffdend)")
    assert api.read(f"{version.path}/logs", lines=1)["logs"].startswith("==> setup failed")


@on_local
def test_the_old_version_and_its_pool_serve_until_the_new_one_is_ready(api, runtime):
    old = api.version(name="app", pool_size=1)
    (old_spare,) = runtime.fill_pools(1)
    new = api.version(name="app", pool_size=1, setup="touch new")
    reconcile_pools()
    assert (old["state"], old["spares"], api.read("templates/app")["id"]) == ("ready", 1, old.id)
    runtime.settle(new, "ready")
    eventually(lambda: reconcile_pools() or not Spare.objects.filter(pk=old_spare).exists())
    runtime.fill_pools(1)
    assert (old["state"], old["spares"], new["spares"]) == ("deprecated", 0, 1)
    assert runtime.output(runtime.session(api, template="app"), "ls") == "new\n"
    pinned = runtime.session(api, template=f"app@{old['digest']}")
    assert (pinned["start"], runtime.output(pinned, "ls")) == ("cold", "")


@on_local
def test_a_slow_build_does_not_replace_a_later_version(api, runtime):
    slow, quick = api.version(name="app", setup="true"), api.version(name="app")
    runtime.settle(slow, "deprecated")
    reconcile(quick)
    assert (slow.states(), api.read("templates/app")["id"]) == (["building", "ready", "deprecated"], quick.id)
