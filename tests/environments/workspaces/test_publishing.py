"""Copying one environment's files over a sibling's, on real pods."""

import pytest

from environments.runtime import current, storage
from environments.workspaces import jobs
from tests.environments.workspaces.conftest import call
from tests.support.needs import on_kubernetes
from tests.support.runtimes import row_of
from tests.support.waiting import eventually


def test_publish_replaces_the_siblings_files_and_restarts_it(api, runtime, active):
    production = runtime.settle(api.environment(name="Production"), "active")
    (
        call(active, "/file?name=new", "PUT", content=b"v2"),
        call(production, "/file?name=old", "PUT", content=b"v1"),
    )
    assert active.do("publish", to="production")["publication"]["state"] == "copying"
    active.do("publish", 409, to="production")
    runtime.settle(production, "active")
    assert (call(production, "/file?name=new").text, call(production, "/file?name=old").status_code) == (
        "v2",
        404,
    )
    assert production.states() == ["starting", "active", "starting", "active"]
    assert active.states() == ["starting", "active"]
    assert runtime.revisions(production) in (["2"], None)


@pytest.mark.parametrize("mishap", ["unreadable file", "source deleted", "source removed"])
def test_if_the_copy_fails_the_sibling_keeps_what_it_had(api, runtime, mishap, monkeypatch):
    if mishap == "unreadable file" and runtime.name == "local":  # There a helper pod may read any file.
        monkeypatch.setattr(storage, "COPY", storage.COPY.replace("cp -RPp", "cat $SOURCE/shut/x; cp -RPp"))
    production = runtime.settle(api.environment(name="production"), "active")
    boot = call(production).json()["boot"]
    script = "touch shut; chmod 0 shut; " * (mishap == "unreadable file") + "exec python3 app.py"
    source = runtime.settle(api.environment({"command": script}), "active")
    source.do("publish", to="production")
    if mishap != "unreadable file":
        source.delete()
    if mishap == "source removed":
        runtime.settle(source, "deleted")
    publication = runtime.settle(production, "active")["publication"]
    assert publication["state"] == "failed"
    assert ("shut" if mishap == "unreadable file" else "was deleted") in publication["reason"]
    assert call(production).json()["boot"] == boot
    assert runtime.revisions(production) in (["1"], None)


@on_kubernetes
@pytest.mark.parametrize("twist", [None, "the copy comes late", "each was the other's source"])
def test_a_copy_does_not_bring_a_removed_source_back(api, runtime, active, twist):
    target = api.environment(name="target")
    runtime.reconcile_until(target, lambda: row_of(target).revision)
    target.do("suspend"), active.do("publish", to="target")
    copy = jobs.next_job(row_of(target), [])
    if twist == "each was the other's source":
        target.do("publish", to=active["name"])
        target.delete()
    active.delete()
    runtime.settle(active, "deleted")
    if twist == "the copy comes late":
        runtime.settle(target, "suspended"), runtime.settle(active, "deleted")
    current.workloads().create(copy)
    eventually(lambda: runtime.pod(target, "copy").ended)
    assert runtime.revisions(active) in (["1"], None)
    for each in (target, active, target):
        runtime.settle(each, each["status"])
    assert not runtime.revisions(active)
    assert row_of(active).due_at is None
