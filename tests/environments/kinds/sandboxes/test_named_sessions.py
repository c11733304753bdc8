"""Tests of what is kept for a sleeping named session, who pays for it, and what frees the name."""

from environments.gateway import targets
from environments.kinds.sandboxes import lifecycle, restarts, restore
from environments.snapshots import reconciler as porter
from kimo.core.storage import spool
from tests.environments.kinds.sandboxes.test_kept_files import session_with_files, terminate
from tests.support.api import APP, Session, expect, status_and_code
from tests.support.needs import on_local
from tests.support.runtimes import reconcile
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of


def start(api, runtime, state, **body):
    return runtime.settle(Session(api, api.create("sessions", **body)), state)


def end_before_it_starts(api, staff, runtime, **body):
    session = Session(api, api.create("sessions", **body))
    expect(staff.post(f"{session.path}:terminate"), 200), runtime.settle(session, "failed")


def wake(api, runtime, name):
    return runtime.settle(Session(api, expect(api.post(f"sessions/{name}:wake"), 200)), "running")


@on_local
def test_a_copy_that_fails_to_start_never_takes_the_files_of_its_original(api, staff, runtime):
    original = terminate(staff, runtime, session_with_files(api, runtime, name="original"))
    for name in ("deleted", "retried"):
        end_before_it_starts(api, staff, runtime, restart_of=original.id, name=name)
    expect(api.delete("sessions/deleted"), 200)
    start(api, runtime, "running", name="retried", template=original["template"])
    assert status_and_code(api.get("sessions/deleted")) == (404, "not_found")
    assert [final_snapshot_of(original)[each] for each in ("state", "kept_for")] == ["ready", "name"]


@on_local
def test_a_wake_whose_command_crashes_keeps_the_files_in_one_snapshot(api, staff, runtime):
    first = terminate(staff, runtime, session_with_files(api, runtime, name="agent"))
    crashing = api.template(command="echo more >>work; exit 1")["name"]
    second = start(api, runtime, "failed", name="agent", template=crashing)
    assert final_snapshot_files(second) == {"work": b"mine\nmore\n"}
    assert [final_snapshot_of(each)["kept_for"] for each in (first, second)] == ["recovery", "name"]


@on_local
def test_delete_frees_a_name_whose_snapshot_stays(api, staff, runtime):
    live, asleep = (
        session_with_files(api, runtime, APP, name=name, final_snapshot=True, public=True) for name in "ab"
    )
    terminate(staff, runtime, asleep)
    assert targets.load([asleep.id])
    for session in (live, asleep):
        session.delete(), runtime.settle(session, "stopped")
        assert (targets.load([session.id]), final_snapshot_files(session)["work"]) == ({}, b"mine\n")
        assert runtime.output(runtime.session(api, name=session["name"]), "ls") == ""


@on_local
def test_delete_with_a_final_snapshot_puts_a_name_to_sleep_this_once(api, runtime):
    first = session_with_files(api, runtime, name="agent", final_snapshot=False)
    expect(api.delete("sessions/agent?final_snapshot=true"), 200), runtime.settle(first, "stopped")
    second = wake(api, runtime, "agent")
    assert (runtime.output(second, "cat work"), second["final_snapshot"]) == ("mine\n", False)


@on_local
def test_a_name_restarted_from_an_older_snapshot_stops_paying_for_its_latest_snapshot(api, staff, runtime):
    first = session_with_files(api, runtime, name="agent")
    older = runtime.snapshot(first)
    terminate(staff, runtime, first)
    end_before_it_starts(api, staff, runtime, name="agent", snapshot_id=older.id)
    assert final_snapshot_of(first)["kept_for"] == "name"
    start(api, runtime, "running", name="agent", template=first["template"])
    assert (final_snapshot_of(first)["kept_for"], older["kept_for"]) == ("recovery", "owner")


@on_local
def test_shared_blocks_are_billed_to_the_paid_snapshot_and_not_the_free_snapshot(api, staff, runtime):
    first = runtime.session(api, name="agent")
    runtime.output(first, "head -c 3000000 /dev/urandom >big")
    terminate(staff, runtime, first)
    second = terminate(staff, runtime, wake(api, runtime, "agent"))
    assert final_snapshot_of(second)["billed_bytes"] > 3_000_000
    final_snapshot_of(first).patch(ttl="30d")
    wake(api, runtime, "agent"), reconcile(final_snapshot_of(second))
    assert (
        final_snapshot_of(first)["billed_bytes"] > 3_000_000 > final_snapshot_of(second)["billed_bytes"] * 100
    )


@on_local
def test_a_name_keeps_the_snapshot_that_it_has_from_an_earlier_session(api, staff, runtime):
    first = terminate(staff, runtime, session_with_files(api, runtime))
    end_before_it_starts(api, staff, runtime, restart_of=first.id, name="agent")
    assert status_and_code(api.delete(first.path)) == (409, "invalid_state_transition")
    assert [final_snapshot_of(first)[each] for each in ("state", "kept_for", "expires_at")] == [
        "ready",
        "name",
        None,
    ]
    expect(api.delete("sessions/agent"), 200)
    assert final_snapshot_of(first)["state"] == "deleting"


@on_local
def test_a_name_with_nothing_to_wake_with_is_charged_no_longer_once_it_is_deleted(api, staff, runtime):
    first = session_with_files(api, runtime, name="agent")
    older = runtime.snapshot(first)
    terminate(staff, runtime, first)
    end_before_it_starts(api, staff, runtime, name="agent", snapshot_id=older.id)
    older.delete(), expect(api.delete("sessions/agent"), 200)
    assert final_snapshot_of(first)["free"]


@on_local
def test_a_wake_does_not_bring_back_a_name_that_was_deleted_a_moment_before(api, staff, runtime, monkeypatch):
    first, is_asleep = (
        terminate(staff, runtime, session_with_files(api, runtime, name="agent")),
        restarts.is_asleep,
    )
    monkeypatch.setattr(
        restarts, "is_asleep", lambda row: lifecycle.delete(row, actor="test") or is_asleep(row)
    )
    assert status_and_code(api.post(f"{first.path}:wake")) == (409, "invalid_state_transition")
    assert api.all("sessions", live=True) == []


@on_local
def test_a_name_falls_back_to_its_previous_snapshot_if_a_backup_lacks_the_capture(
    api, staff, runtime, monkeypatch
):
    first = terminate(staff, runtime, session_with_files(api, runtime, name="agent"))
    second = wake(api, runtime, "agent")
    with monkeypatch.context() as patch:
        patch.setattr(porter, "_advance_upload", lambda snapshot: None)
        staff.post(f"{second.path}:terminate")
        runtime.reconcile_until(second, lambda: final_snapshot_of(second)["state"] == "uploading")
    assert list(restore.compare_folders(set(), set(), actor="test")) == []
    spool.remove(second["final_snapshot_id"])
    assert len(list(restore.compare_folders(set(), set(), actor="test"))) == 1
    assert (final_snapshot_of(second).id, final_snapshot_of(first)["kept_for"]) == (
        final_snapshot_of(first).id,
        "name",
    )
