"""Backup and restore, with PostgreSQL's own programs. test_payments.py covers restored invoices."""

import shutil
import sys

import httpx
import psycopg
import pytest
from django.conf import settings as django_settings
from django.core.management import CommandError

from billing.models import BillingInterval
from environments.pools.models import Spare
from environments.runtime import current
from kimo.core import crypto, redis
from tests.environments.snapshots.folders import stored_objects
from tests.support import backups
from tests.support.api import LOOPBACK_OPTIONS, Api, Environment, Session
from tests.support.needs import on_local
from tests.support.runtimes import reconcile, row_of
from tests.support.waiting import eventually, later


def notes(environment, text=None):
    address = environment.do("ensure")["upstream"] + "/file?name=notes"
    return httpx.request("PUT" if text else "GET", address, content=text, **LOOPBACK_OPTIONS).text


def is_charged(stored):
    return BillingInterval.objects.filter(subject=stored.id, ended_at=None).exists()


def test_a_secret_that_was_sealed_in_format_1_still_opens(settings):
    settings.SECRET_KEY = "the key of an installation that has been upgraded"
    sealed = (
        "v1:gAAAAABrMDJHUWRctO23sS_at1g1W74e4TkBjjPjZmR24b2rI_nY6AFZ1Z8ipph66J3"
        "AAjmJe43gMVjqabzrc-6YUVFFIOvUdd1Xg8e0gNUOML-MSJ0tcrk="
    )
    assert crypto.unseal(sealed, "env-1") == {"TOKEN": "h\N{LATIN SMALL LETTER U WITH DIAERESIS}sh"}
    with pytest.raises(crypto.SecretUnreadable):
        crypto.unseal(sealed, "env-2")


@on_local
def test_all_that_was_backed_up_works_in_a_new_home_with_a_new_database(api, runtime, new_stack, tmp_path):
    environment = runtime.settle(api.environment(public=True, secret_env={"TOKEN": "hush"}), "active")
    notes(environment, "First draft")
    volume = runtime.settle(api.volume(), "available")
    session = runtime.session(api, volume_id=volume.id)
    runtime.output(session, 'echo saved >file; echo lasting >"$VOLUME/file"; head -c 400000 /dev/zero')
    run, snapshot = api.all("runs")[0], runtime.snapshot(session)
    backups.run_script(
        backups.BACK_UP,
        tmp_path,
        KIMO_HOME=django_settings.HOME.path,
        KIMO_DATABASE_URL=backups.database_url(),
    )

    with psycopg.connect(django_settings.HOME.database_url, autocommit=True) as server:
        server.execute("CREATE DATABASE restored")
    command, url = (sys.executable, "-m", "kimo", "up", "--restored"), backups.database_url("restored")
    stack = new_stack(tmp_path, command, KIMO_DATABASE_URL=url)
    backups.run_script(backups.RESTORE, tmp_path, KIMO_HOME=stack.home.path, KIMO_DATABASE_URL=url)
    try:
        stack.start()
        assert "The database has caught up" in stack.read_log()
        assert "missing" not in stack.read_log()
        again = Api(stack.origin, api.key)
        environment = Environment(again, again.read(environment.path))
        assert stack.request(environment, "/file?name=notes").text == "First draft"
        assert stack.request(environment).json()["env"]["TOKEN"] == "hush"
        assert again.get(f"runs/{run['id']}/stdout").content == bytes(400000)
        eventually(lambda: again.read(volume.path)["state"] == "available")
        fork = again.session(snapshot_id=snapshot.id, volume_id=volume.id)
        assert fork.output('cat file "$VOLUME/file"') == "saved\nlasting\n"
    finally:
        stack.stop()


@pytest.mark.slow
def test_restoring_an_older_database_removes_no_files_and_ends_no_session(
    api, runtime, tmp_path, sweep, monkeypatch
):
    pooled = api.template(pool_size=1, pool_for="environments")["name"]
    (spare_id,) = runtime.fill_pools(1)
    source, target = (runtime.settle(api.environment(name=name), "active") for name in ("source", "target"))
    session = runtime.session(api)
    session.do("pause"), runtime.settle(session, "paused")
    notes(source, "Published"), source.do("publish", to="target")
    volume, run = api.volume(), session.start("echo once >>count")
    backups.dump(tmp_path)

    notes(runtime.settle(target, "active"), "Changed since")
    claimed = runtime.settle(api.environment(template=pooled), "active")
    assert (notes(claimed, "Private"), claimed.id) == ("Private", spare_id)
    newer = api.volume()
    runtime.settle(volume, "available"), runtime.settle(newer, "available")
    session.do("resume"), runtime.settle(session, "running")
    runtime.reconcile_until(run, lambda: run["ended_at"])
    session.do("pause"), runtime.settle(session, "paused")
    last_event = api.all("events")[0]["sequence"]

    backups.roll_back(tmp_path), redis.client().flushall()
    monkeypatch.setattr("environments.workloads.survey.PAGE_LINES", 2 if runtime.name == "local" else 10**4)
    with later(3700):
        said = backups.run_restored_command()
        assert f"The workspace {spare_id} has no environment" in said
        assert f"The disk {newer.id} has no volume" in said
        assert "missing" not in said
        eventually(lambda: sweep() and not runtime.pod(claimed))
        assert not Spare.objects.filter(pk=spare_id).exists()
        assert (runtime.revisions(claimed) in (["1"], None), row_of(volume).state) == (True, "available")
        assert set(current.volumes().list()) == {volume.id, newer.id}
        assert (target["publication"]["state"], run["state"]) == ("done", "cancelled")
        runtime.settle(target, "suspended").do("wake")
        assert notes(runtime.settle(target, "active")) == "Changed since"
        runtime.settle(session, "paused").do("resume")
        assert runtime.output(runtime.settle(session, "running"), "cat count") == "once\n"
        assert api.all("events", subject=target.id)[0]["sequence"] > last_event + 10**9


@on_local
def test_a_restore_reports_and_stops_billing_deleted_data_and_keeps_extended_snapshots(
    api, runtime, tmp_path, settings
):
    environment = runtime.settle(api.environment(secret_env={"TOKEN": "hush"}), "active")
    volume, session = runtime.settle(api.volume(), "available"), runtime.session(api)
    prolonged = runtime.snapshot(session)
    prolonged.patch(ttl="1h")
    kept = stored_objects()
    runtime.output(runtime.settle(session, "running"), "head -c 9999 /dev/urandom >file")
    deleted = runtime.snapshot(session)
    backups.dump(tmp_path)

    prolonged.patch(ttl="30d")
    for each in (environment, volume, deleted):
        each.delete(), runtime.settle(each, "deleted")
    newer = runtime.session(api)

    backups.roll_back(tmp_path)
    with later(7200):
        key, settings.SECRET_KEY = settings.SECRET_KEY, "another"
        said = backups.run_restored_command()
        settings.SECRET_KEY = key
        for message in (
            f"KIMO_SECRET_KEY does not open the secrets of {environment.id}",
            f"The workspace of {environment.id} is missing",
            f"The disk of {volume.id} is missing",
            f"The snapshot {deleted.id} lacks blocks",
            f"The session {newer.id} has no row",
        ):
            assert message in said
        reconcile(prolonged)
        assert (prolonged["state"], stored_objects()) == ("ready", kept)
        assert (is_charged(volume), is_charged(deleted)) == (False, False)

        current.volumes().create(volume.id, 1)
        assert volume.id not in backups.run_restored_command()
        assert is_charged(volume)
        runtime.settle(environment, "suspended").do("wake"), runtime.settle(environment, "active")


def test_a_restore_changes_nothing_if_the_runtime_is_unreachable(api, settings, monkeypatch, tmp_path):
    monkeypatch.setattr("environments.workloads.survey.RUNTIME_TIMEOUT_S", 0)
    settings.RUNTIME, settings.NODE_SOCKET = "local", tmp_path / "none"
    current.workloads.cache_clear()
    with pytest.raises(CommandError, match=r"node cannot be reached.*Nothing has been changed"):
        backups.run_restored_command()
    current.workloads.cache_clear()


def test_a_named_session_whose_workspace_is_lost_wakes_from_its_source_snapshot(api, staff, runtime):
    def sleep(session):
        staff.post(f"{session.path}:terminate"), runtime.settle(session, "stopped")

    def wake():
        return runtime.settle(Session(api, api.post("sessions/agent:wake").json()), "running")

    runtime.output(first := runtime.session(api, name="agent"), "echo mine >work"), sleep(first)
    runtime.lose_pod(second := wake())
    eventually(lambda: not runtime.pod(second))
    shutil.move(runtime.store / "sessions/v1" / second.id, runtime.store / "sessions/v1/ses-stray")
    said = backups.run_restored_command()
    assert f"The workspace of {second.id} is missing" in said
    assert "The session ses-stray has no row" in said
    runtime.settle(second, "failed")
    assert runtime.output(wake(), "cat work") == "mine\n"
