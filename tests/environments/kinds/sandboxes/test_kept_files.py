"""Tests of a session's files after it ends, on real pods. The tests run each reconcile themselves."""

import io
import tarfile

from environments.guest.program.wire import MAX_DEPTH
from environments.kinds.sandboxes.models import Session
from environments.snapshots.models import Snapshot as SnapshotRow
from kimo.core.storage import spool
from tests.support.api import Run, expect, status_and_code
from tests.support.api import Session as SessionOf
from tests.support.needs import on_local
from tests.support.runtimes import reconcile
from tests.support.waiting import later, run_concurrently
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of, stored_workspaces

DAY = 86400
TOO_DEEP = f"mkdir -p {'d/' * (MAX_DEPTH + 1)}"


def session_with_files(api, runtime, definition=None, **body):
    session = runtime.session(api, definition, **body)
    runtime.output(session, "echo mine >work")
    return session


def terminate(staff, runtime, session):
    expect(staff.post(f"{session.path}:terminate"), 200)
    return runtime.settle(session, "stopped")


def test_an_automatic_final_snapshot_is_free_and_lasts_three_days_with_the_secrets(api, staff, runtime):
    session = session_with_files(api, runtime, env={"A": "1"}, secret_env={"B": "2"})
    final = final_snapshot_of(terminate(staff, runtime, session))
    assert (final["free"], final["trigger"], stored_workspaces(runtime) & {session.id}) == (
        True,
        "final",
        set(),
    )
    with later(3 * DAY - 100):
        reconcile(final)
        assert final["state"] == "ready"
    again = runtime.session(api, restart_of=session.id)
    assert runtime.output(again, "cat work; echo $A $B") == "mine\n1 2\n"
    with later(3 * DAY + 1):
        runtime.settle(final, "deleted")
    assert (Session.objects.get(pk=session.id).sealed_secret_env, final.usage()) == ("", {})


def test_files_are_discarded_on_delete_policy_kill_or_opt_out(api, staff, runtime):
    deleted, killed, later_deleted = (session_with_files(api, runtime) for _ in range(3))
    unwanted = session_with_files(api, runtime, final_snapshot=False)
    deleted.delete(), expect(staff.post(f"{killed.path}:kill"), 200), terminate(staff, runtime, unwanted)
    for session in (deleted, killed, unwanted):
        assert runtime.settle(session, "stopped")["final_snapshot_id"] is None
        assert session.id not in stored_workspaces(runtime)
    terminate(staff, runtime, later_deleted).delete()
    runtime.settle(final_snapshot_of(later_deleted), "deleted")


def test_what_a_command_wrote_before_its_session_was_running_is_kept(api, runtime):
    for script in ("echo result >out; exit 1", "echo result >out; sleep 1; exit 1"):
        session = runtime.settle(api.session({"command": script, "ports": [{"port": 8000}]}), "failed")
        assert (session["started_at"], final_snapshot_files(session)["out"]) == (None, b"result\n")


def test_sparse_files_and_deep_folders_are_saved(api, runtime):
    session, deep = runtime.session(api, final_snapshot=True), "d/" * 130
    runtime.output(session, f"truncate -s 3G sparse; echo end >>sparse; mkdir -p {deep}; echo low >{deep}f")
    session.delete(), runtime.settle(session, "stopped")
    again = runtime.session(api, restart_of=session.id)
    found = runtime.output(again, f"stat -c %s sparse; tail -c 4 sparse; cat {deep}f; du -m sparse | cut -f1")
    assert found.split()[:3] == [str(3 * 2**30 + 4), "end", "low"]
    assert int(found.split()[3]) < 20


def test_after_a_failed_capture_the_workspace_is_kept_with_the_true_cause_and_tried_again(
    api, runtime, monkeypatch
):
    session = session_with_files(api, runtime, final_snapshot=True)
    with monkeypatch.context() as patch:
        patch.setattr(spool.Disk, "has_room_for_copies", lambda disk: disk.setting != "KIMO_SPOOL")
        session.delete()
        runtime.reconcile_until(session, lambda: session["workspace_kept_until"])
    assert session.ending() == ("failed", "client_delete")
    assert "nearly full" in session["state_detail"]
    assert session.id in stored_workspaces(runtime)
    session.snapshot()
    assert final_snapshot_files(runtime.settle(session, "failed")) == {"work": b"mine\n"}
    assert (final_snapshot_of(session)["kept_for"], final_snapshot_of(session)["expires_at"]) == (
        "owner",
        None,
    )
    assert (session["workspace_kept_until"], session.id in stored_workspaces(runtime)) == (None, False)


def test_a_workspace_that_cannot_be_captured_is_taken_over_by_a_restart(api, runtime):
    session = session_with_files(api, runtime, final_snapshot=True)
    runtime.output(session, TOO_DEEP), session.delete()
    runtime.reconcile_until(session, lambda: session["workspace_kept_until"])
    again = runtime.session(api, restart_of=session.id, final_snapshot=False)
    runtime.settle(session, "failed")
    assert runtime.output(again, "cat work; ls") == "mine\nd\nwork\n"
    again.delete(), runtime.settle(again, "stopped")
    assert session.id not in stored_workspaces(runtime)


@on_local
def test_a_kept_workspace_is_retried_automatically_and_removed_after_three_days(api, staff, runtime):
    session = session_with_files(api, runtime)
    runtime.output(session, TOO_DEEP), staff.post(f"{session.path}:terminate")
    runtime.reconcile_until(session, lambda: session["workspace_kept_until"])
    first = session["final_snapshot_id"]
    with later(3 * DAY - 100):
        runtime.reconcile_until(
            session,
            lambda: session["final_snapshot_id"] != first and final_snapshot_of(session)["state"] == "error",
        )
        assert session.id in stored_workspaces(runtime)
    with later(3 * DAY + 100):
        runtime.settle(session, "stopped")
    assert session.id not in stored_workspaces(runtime)


def test_a_named_session_sleeps_and_concurrent_callers_wake_it_once(api, staff, runtime):
    first = session_with_files(api, runtime, name="Agent", secret_env={"B": "2"})
    assert (
        "name"
        in expect(api.post("sessions", json={"name": "agent", "template": first["template"]}), 400)["error"][
            "fields"
        ]
    )
    terminate(staff, runtime, first)
    assert (final_snapshot_of(first)["expires_at"], final_snapshot_of(first)["free"]) == (None, False)
    answers = run_concurrently(
        *[lambda: expect(api.post("sessions/agent/runs", json={"command": "true"}), 201)] * 4
    )
    assert len({answer["session"] for answer in answers}) == len(api.all("sessions", live=True)) == 1
    second = runtime.settle(SessionOf(api, api.read("sessions/agent")), "running")
    for answer in answers:
        runtime.settle(Run(api, answer), "succeeded")
    assert (second["restart_of"], runtime.output(second, "cat work; echo $B")) == (first.id, "mine\n2\n")
    assert final_snapshot_of(first)["free"]
    assert status_and_code(api.post(f"{first.path}/runs", json={"command": "true"})) == (
        409,
        "invalid_state_transition",
    )
    second.delete(), runtime.settle(second, "stopped")
    assert status_and_code(api.post("sessions/agent:wake")) == (404, "not_found")
    assert runtime.output(runtime.session(api, name="agent"), "ls") == ""


@on_local
def test_a_session_name_is_scoped_to_its_project(api, other_org_api, runtime):
    session = api.session(name="agent")
    neighbour = api.with_new_key(project=api.create("projects", name="other")["id"])
    for key in (other_org_api, neighbour):
        assert status_and_code(key.get("sessions/agent")) == (404, "not_found")
    assert neighbour.session(name="agent", template=session["template"]).id != session.id


@on_local
def test_a_snapshot_downloads_as_a_tar_with_its_modes_and_links(api, runtime):
    session = session_with_files(api, runtime)
    runtime.output(session, "mkdir empty; chmod 750 work; ln work twin; ln -s /etc out; truncate -s 9M hole")
    content = api.get(f"{runtime.snapshot(session).path}/tar").content
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        assert (tar.getmember("work").mode, tar.getmember("out").linkname) == (0o750, "/etc")
        assert [tar.extractfile(name).read() for name in ("twin", "hole")] == [b"mine\n", bytes(9 * 2**20)]
        assert tar.getmember("empty").isdir()
    assert SnapshotRow.objects.get().format == 2
