"""Tests of snapshots of real pods. The tests run the worker's and the porter's steps in a chosen order."""

import asyncio
import time

import pytest

from environments.controller import guests
from environments.guest.program.wire import MAX_DEPTH
from environments.kinds.sandboxes.models import Session
from environments.snapshots import capture
from environments.snapshots.models import Block, Hold
from environments.snapshots.models import Snapshot as SnapshotRow
from environments.snapshots.trees import TreeValidator
from kimo.core.storage import objects, spool
from kimo.ops.retention import delete_old
from tests.environments.snapshots.folders import capture_folder, snapshot_folder, stored_objects
from tests.support.api import Snapshot, expect, status_and_code
from tests.support.needs import on_local
from tests.support.runtimes import advance_snapshot, reconcile
from tests.support.waiting import eventually, later
from tests.support.workspace_files import final_snapshot_of

MAKE_UNUSUAL_FILES = r"""
mkdir -p empty deep/er shut && echo hi >deep/er/file && echo secret >shut/file && chmod 0 shut/file shut
printf x >"$(printf 'odd\377 name')" && printf '#!/bin/sh\n' >run && chmod 750 run && chmod 555 deep
ln -s /etc/passwd out && ln -s nowhere dangling && ln run twin && mkfifo pipe
head -c 3000000 /dev/urandom >large && rm given
"""
LISTING = r"""
stat -c %a shut && chmod u+rx shut && stat -c %a shut/file && cat deep/er/file && cksum large
find . -mindepth 1 ! -type p -printf '%y %m %n %T@ %l %p\n' | sort | od -c
"""
TICKER = "(while :; do date +%s%N >>ticks; sleep 0.02; done) >/dev/null 2>&1 &"


def ticks_up_to(moment, runtime, session):
    """Wait until the ticker has passed `moment`, and return all of its timestamps."""
    return eventually(
        lambda: (seen := [*map(int, runtime.output(session, "cat ticks").split())])[-1] > moment and seen
    )


def test_a_fork_has_the_same_files_modes_links_and_empty_folders(api, runtime):
    session = runtime.session(api, {"files": {"given": "by the template"}})
    runtime.output(session, MAKE_UNUSUAL_FILES)
    snapshot = runtime.snapshot(session, name="First")
    assert snapshot.states() == ["creating", "uploading", "ready"]
    assert session.states()[-3:] == ["running", "snapshotting", "running"]
    assert snapshot["size_bytes"] == 3_000_021 < snapshot["billed_bytes"] == sum(stored_objects().values())
    fork = runtime.session(api, snapshot_id=snapshot.id)
    assert (fork["template"], fork["start"], Hold.objects.count()) == (session["template"], "cold", 0)
    again = runtime.snapshot(fork)
    assert (again["parent_id"], again["billed_bytes"]) == (snapshot.id, 0)
    assert runtime.output(fork, LISTING) == runtime.output(session, LISTING)


def test_the_command_starts_only_once_the_files_are_there(api, runtime):
    session = runtime.session(api, {"command": "cat note; exec sleep 100"})
    runtime.output(session, "echo restored >note")
    fork = runtime.session(api, snapshot_id=runtime.snapshot(session).id)
    eventually(lambda: api.read(f"{fork.path}/logs")["logs"] == "restored\n")


def test_the_guest_is_frozen_only_while_it_is_read_and_thaws_if_kimo_goes_away(api, runtime):
    session = runtime.session(api)
    runtime.output(session, f"head -c 100000000 /dev/zero >large; {TICKER}")

    async def read_a_little():
        parts = guest.capture()
        await anext(parts)
        began = time.time_ns()
        await asyncio.sleep(1)
        ended = time.time_ns()
        await parts.aclose()
        return began, ended

    guest = Session.objects.get().guest
    began, ended = asyncio.run(read_a_little())
    assert not [tick for tick in ticks_up_to(ended, runtime, session) if began < tick < ended]


def test_a_run_goes_on_through_a_snapshot_and_a_later_one_waits_for_it(api, runtime):
    session = runtime.session(api)
    early = session.start("until [ -e late ]; do sleep 0.05; done; echo survived")
    snapshot, late = session.snapshot(), session.start("touch late")
    assert (session["state"], late["state"]) == ("snapshotting", "queued")
    assert status_and_code(api.post(f"{session.path}:pause")) == (409, "invalid_state_transition")
    assert status_and_code(api.post(f"{session.path}/snapshot")) == (409, "invalid_state_transition")
    assert runtime.settle(snapshot, "ready")["entries"] == 0
    runtime.settle(late, "succeeded"), runtime.settle(early, "succeeded")


def test_a_stop_during_a_capture_happens_after_it_and_the_upload_needs_no_pod(api, runtime, monkeypatch):
    session = runtime.session(api, {"files": {"note": "kept"}})
    snapshot = session.snapshot()
    assert session.delete()["state"] == "snapshotting"
    with monkeypatch.context() as patch:
        patch.setattr(objects, "put", lambda *_: (_ for _ in ()).throw(objects.StorageError("Away")))
        runtime.settle(session, "stopped")
    assert session.states()[-4:] == ["snapshotting", "running", "stopping", "stopped"]
    assert (session["state_reason"], snapshot["state"], runtime.pod(session)) == (
        "client_delete",
        "uploading",
        None,
    )
    assert runtime.settle(snapshot, "ready")["size_bytes"] == 4


def test_a_pod_that_is_lost_in_a_capture_fails_its_session_and_leaves_no_snapshot(api, runtime):
    session = runtime.session(api)
    snapshot = session.snapshot()
    runtime.lose_pod(session)
    runtime.settle(snapshot, "error")
    assert session.ending() == ("failed", "host_failure")
    assert session.states()[-2:] == ["snapshotting", "failed"]


@on_local
def test_a_guest_that_stays_silent_fails_its_session(api, runtime):
    session = runtime.session(api, {"user": 0})
    session.start("kill -9 $PPID")
    eventually(lambda: not guests.probe(Session.objects.get().guest, timeout_s=10))
    reconcile(snapshot := session.snapshot())
    assert (snapshot["state"], session["state"]) == ("creating", "snapshotting")
    with later(30):
        runtime.settle(snapshot, "error")
    assert session.ending() == ("failed", "host_failure")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("head -c 2000000 /dev/urandom >large", "larger than the limit"),
        (f"mkdir -p {'d/' * (MAX_DEPTH + 1)}", "nested"),
    ],
    ids=["size", "depth"],
)
@on_local
def test_a_workspace_past_a_limit_gets_no_snapshot_and_loses_nothing(
    api, runtime, settings, monkeypatch, command, cause
):
    monkeypatch.setattr(capture, "max_size_bytes", lambda _: 2**20)
    session = runtime.session(api)
    runtime.output(session, command)
    assert cause in runtime.settle(session.snapshot(), "error")["reason"]
    assert (session["state"], list(settings.SPOOL.iterdir())) == ("running", [])
    runtime.output(session, "rm -r *")
    assert runtime.snapshot(session)["parent_id"] is None


@pytest.mark.parametrize("ending", ["deleted while paused", "expired"])
def test_a_final_snapshot_is_taken_on_expiry_or_on_delete_while_paused(api, runtime, ending):
    session = runtime.session(api, final_snapshot=ending == "expired", max_lifetime_s=100)
    runtime.output(session, "echo last >words")
    if ending == "expired":
        with later(101):
            runtime.settle(session, "expired")
    else:
        session.do("pause"), runtime.settle(session, "paused")
        expect(api.delete(session.path, params={"final_snapshot": "true"}), 200)
        runtime.settle(session, "stopped")
    assert (final_snapshot_of(session)["state"], final_snapshot_of(session)["size_bytes"]) == ("ready", 5)
    eventually(lambda: not runtime.leftovers(session.id))


@on_local
def test_a_session_is_stopped_only_once_its_final_snapshot_is_ready_and_fails_with_it(
    api, runtime, monkeypatch
):
    session = runtime.session(api, {"files": {"a": "b"}}, final_snapshot=True)
    monkeypatch.setattr(objects, "put", lambda *_: (_ for _ in ()).throw(objects.StorageError("Away")))
    session.delete()
    (
        runtime.reconcile_until(session, lambda: final_snapshot_of(session)["state"] == "uploading"),
        reconcile(session),
    )
    assert session["state"] == "stopping"
    with later(700):
        runtime.settle(final_snapshot_of(session), "error")
        runtime.reconcile_until(session, lambda: session["state"] == "failed")
    assert session["state_detail"] == "Its final snapshot failed. Away. Its workspace is kept"


@on_local
def test_a_policy_kill_waits_for_no_capture_and_takes_no_final_snapshot(api, staff, runtime):
    session, stopping = (runtime.session(api, final_snapshot=True) for _ in range(2))
    snapshot = session.snapshot()
    session.delete(), stopping.delete()
    assert expect(staff.post(f"{session.path}:kill"), 200)["state"] == "stopping"
    expect(staff.post(f"{stopping.path}:kill"), 200)
    assert (snapshot["state"], final_snapshot_of(stopping)["state"]) == ("error", "error")
    assert runtime.settle(session, "stopped")["final_snapshot_id"] is None
    assert session["state_reason"] == "policy_violation"
    assert not runtime.pod(runtime.settle(stopping, "failed"))


@on_local
def test_a_capture_waits_for_room_in_the_spool_if_an_upload_will_make_some(
    api, runtime, tmp_path, monkeypatch
):
    session, others = runtime.session(api), [capture_folder(api, tmp_path) for _ in range(4)]
    snapshot = session.snapshot()
    advance_snapshot(snapshot.id)
    assert (snapshot["state"], snapshot["reason"]) == (
        "creating",
        "It waits for its organization's other uploads",
    )
    monkeypatch.setattr(spool.Disk, "has_room_for_copies", lambda disk: disk.setting != "KIMO_SPOOL")
    advance_snapshot(others.pop().pk), advance_snapshot(snapshot.id)
    assert (snapshot["state"], "nearly full" in snapshot["reason"]) == ("creating", True)
    for each in others:
        advance_snapshot(each.pk)
    assert "nearly full" in runtime.settle(snapshot, "error")["reason"]
    assert session["state"] == "running"


def test_a_service_is_frozen_for_the_capture_too(api, runtime, monkeypatch):
    session = runtime.session(api, {"services": [{"name": "db", "command": f"{TICKER} wait"}]})
    check_frame, span = TreeValidator.check_frame, []

    def slow_check_frame(validator, part, data):
        if not span:
            span.append(time.time_ns()), time.sleep(0.5), span.append(time.time_ns())
        return check_frame(validator, part, data)

    runtime.output(session, "head -c 100000000 /dev/zero >large")
    monkeypatch.setattr(TreeValidator, "check_frame", slow_check_frame)
    runtime.snapshot(session)
    assert not [tick for tick in ticks_up_to(span[1], runtime, session) if span[0] < tick < span[1]]


def test_a_session_from_a_damaged_snapshot_fails_and_names_the_block(api, runtime, tmp_path):
    (tmp_path / "file").write_text("content")
    snapshot = snapshot_folder(api, tmp_path)
    objects.put((block := Block.objects.get(uses__stream="content")).key, b"rubbish")
    fork = runtime.settle(api.session(snapshot_id=snapshot.pk), "failed")
    assert fork["state_reason"] == "host_failure"
    assert f"{snapshot.pk} is damaged: block {block.digest[:16]} does not match" in fork["state_detail"]
    assert not Hold.objects.exists()


def test_a_restore_that_is_cut_off_begins_again_and_its_snapshot_outlasts_a_delete(
    api, runtime, tmp_path, monkeypatch
):
    (tmp_path / "file").write_text("content")
    snapshot, get, reads = Snapshot(api, {"id": snapshot_folder(api, tmp_path).pk}), objects.get, []
    content_key = Block.objects.get(uses__stream="content").key

    def flaky(key):
        reads.append(key)
        if key == content_key and reads.count(key) == 1:
            raise objects.StorageError("Away")
        return get(key)

    monkeypatch.setattr(objects, "get", flaky)
    fork = api.session(snapshot_id=snapshot.id)
    snapshot.delete(), reconcile(snapshot)
    assert snapshot["state"] == "deleting"
    assert status_and_code(api.post("sessions", json={"snapshot_id": snapshot.id})) == (
        409,
        "invalid_state_transition",
    )
    assert runtime.output(runtime.settle(fork, "running"), "ls -A; cat file") == "file\ncontent"
    assert reads.count(content_key) == 2
    runtime.settle(snapshot, "deleted")
    assert (stored_objects(), snapshot["billed_bytes"], api.all("snapshots")) == ({}, 0, [])


def test_a_snapshot_expires_and_its_row_is_deleted_later(api, tmp_path):
    snapshot = Snapshot(api, {"id": snapshot_folder(api, tmp_path).pk})
    assert snapshot.patch(ttl="1h", name="Mine")["expires_at"]
    assert SnapshotRow.objects.get().due_at == SnapshotRow.objects.get().expires_at
    assert snapshot.patch(expires_at=None)["expires_at"] is SnapshotRow.objects.get().due_at is None
    snapshot.patch(ttl=60)
    assert [snapshot.patch(ttl=None, name=None)[field] for field in ("expires_at", "name")] == [None, None]
    snapshot.patch(ttl="90 min")
    with later(3600):
        reconcile(snapshot)
    assert snapshot["state"] == "ready"
    with later(5401):
        assert "past its expires_at" in api.post("sessions", json={"snapshot_id": snapshot.id}).text
        reconcile(snapshot)
    assert [change["reason"] for change in snapshot.trace()][-2] == "It has expired"
    assert api.all("events", subject=snapshot.id)[0]["type"] == "snapshot.deleted"
    with later(91 * 86400):
        delete_old()
    assert status_and_code(api.get(snapshot.path)) == (404, "not_found")


def test_only_its_owners_see_or_use_a_snapshot(api, staff, other_org_api, tmp_path):
    ours, theirs = snapshot_folder(api, tmp_path).pk, snapshot_folder(other_org_api, tmp_path).pk
    neighbour = api.with_new_key(project=api.create("projects", name="other")["id"])
    for key, snapshot_id in ((other_org_api, ours), (neighbour, ours), (staff, theirs)):
        assert (
            "no such snapshot"
            in expect(key.post("sessions", json={"snapshot_id": snapshot_id}), 400)["error"]["message"]
        )
    for key in (other_org_api, neighbour):
        assert status_and_code(key.delete(f"snapshots/{ours}")) == (404, "not_found")


def test_bad_requests_name_their_cause(api, tmp_path):
    snapshot = snapshot_folder(api, tmp_path)
    for body, cause in [
        ({"expires_at": "2001-01-01"}, "has passed"),
        ({"ttl": 1, "expires_at": "2999-01-01"}, "not both"),
    ]:
        assert cause in expect(api.patch(f"snapshots/{snapshot.pk}", json=body), 400)["error"]["message"]
    SnapshotRow.objects.update(size_bytes=2**30)
    assert "more than this tier's disk" in api.post("sessions", json={"snapshot_id": snapshot.pk}).text
    assert not Hold.objects.exists()
    assert "snapshot_id" in expect(api.post("sessions", json={}), 400)["error"]["message"]
