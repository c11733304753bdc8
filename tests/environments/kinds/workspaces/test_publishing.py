"""Tests of publishing an environment's files to a sibling, and of its snapshots, on real pods."""

import pytest

from environments.kinds.workspaces import jobs
from environments.runtime import current
from kimo.core.scheduling.controllers import registry
from tests.environments.kinds.workspaces.conftest import call
from tests.support.api import APP, Snapshot
from tests.support.needs import on_kubernetes, on_local
from tests.support.runtimes import reconcile, row_of
from tests.support.waiting import eventually, later


def publish(runtime, source, target, **body):
    """Publish `source` to `target`, and return the publication once it has ended."""
    source.do("publish", to=target.id, **body)
    runtime.reconcile_until(source, lambda: reconcile(target) or target["publication"]["state"] != "copying")
    return runtime.settle(target, "active")["publication"]


def test_publish_keeps_what_only_the_sibling_has_unless_told_to_replace_it(api, runtime, active):
    production = runtime.settle(api.environment(name="Production"), "active")
    (
        call(active, "/file?name=new", "PUT", content=b"v2"),
        call(production, "/file?name=db", "PUT", content=b"1"),
    )
    assert publish(runtime, active, production)["state"] == "done"
    assert [call(production, f"/file?name={name}").text for name in ("new", "db")] == ["v2", "1"]
    assert production.states() == ["starting", "active", "starting", "active"]
    assert active.states() == ["starting", "active"]
    assert runtime.revisions(production) in (["2"], None)

    undo_id = publish(runtime, active, production, replace=True)["undo_snapshot_id"]
    assert call(production, "/file?name=db").status_code == 404
    production.do("restore", snapshot_id=undo_id)
    active.do("publish", 409, to="production")
    assert call(runtime.settle(production, "active"), "/file?name=db").text == "1"


def test_if_the_copy_fails_the_sibling_keeps_what_it_had_and_runs_on(api, runtime, active):
    command = f"mkdir -p {'d/' * 600}; exec python3 app.py"
    source, boot = (
        runtime.settle(api.environment({"command": command}), "active"),
        call(active).json()["boot"],
    )
    publication = publish(runtime, source, active)
    assert (publication["state"], "nested" in publication["reason"]) == ("failed", True)
    assert call(active).json()["boot"] == boot
    assert runtime.revisions(active) in (["1"], None)


@on_local
def test_nothing_is_replaced_unless_it_has_been_saved(api, runtime, active):
    target = runtime.settle(api.environment(), "active")
    runtime.output(target, f"mkdir -p {'d/' * 600}")
    publication = publish(runtime, active, target, replace=True)
    assert (publication["state"], "could not be saved first" in publication["reason"]) == ("failed", True)
    assert runtime.output(target, "ls") == "app.py\nd\n"


@pytest.mark.parametrize("deleted", ["source", "target"])
def test_a_delete_during_a_publish_leaves_nothing_behind(api, runtime, active, deleted):
    target = runtime.settle(api.environment(), "active")
    call(active, "/file?name=new", "PUT", content=b"v2"), active.do("publish", to=target.id)
    gone, other = (active, target) if deleted == "source" else (target, active)
    reconcile(target), gone.delete()
    runtime.settle(gone, "deleted"), runtime.settle(other, "active")
    assert (runtime.revisions(gone) or [], runtime.leftovers(gone.id)) == ([], [])
    assert target["publication"]["state"] == ("done" if deleted == "source" else "failed")
    assert call(other, "/file?name=new").text == "v2"


@on_kubernetes
def test_a_helper_that_is_made_late_does_not_bring_a_removed_workspace_back(api, runtime, active):
    active.do("deploy", template=api.template(files=APP["files"] | {"new": ""})["name"])
    helper = jobs.next_job(row_of(active), [])
    active.delete(), runtime.settle(active, "deleted")
    current.workloads().create(helper)
    eventually(lambda: runtime.pod(active, helper.ref.role).is_running)
    runtime.settle(active, "deleted")
    assert (runtime.leftovers(active.id), list(runtime.store.glob(f"v1/{active.id}"))) == ([], [])


@on_local
def test_a_schedule_keeps_snapshot_keep_snapshots_and_skips_a_suspended_environment(api, runtime, active):
    def tick(hours):
        with later(hours * 3600 + 10 * hours):
            registry["environment"].apply_deadlines("test")
            runtime.settle(active, active["status"])
            for snapshot in api.all("snapshots"):
                reconcile(Snapshot(api, snapshot))
        return [each["id"] for each in api.all("snapshots", trigger="schedule", state="ready")]

    active.patch(snapshot_every_s="1h", snapshot_keep=2)
    first, second, third = tick(1), tick(2), tick(3)
    assert (len(first), second[1:], third[1:]) == (1, first, second[:1])
    with later(3.5 * 3600):
        active.do("suspend"), runtime.settle(active, "suspended")
    assert third != tick(4) == tick(5)
