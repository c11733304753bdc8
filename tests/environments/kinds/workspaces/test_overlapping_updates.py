"""Tests of updates that overlap with each other, the removal of stored files, or a backup restore."""

import asyncio
import shutil

import pytest

from environments.catalog import lifecycle as catalog
from environments.catalog.models import Context
from environments.kinds.workspaces import restore, transfers
from environments.kinds.workspaces.models import Environment as EnvironmentRow
from environments.kinds.workspaces.models import Update
from environments.runtime import seeds
from environments.runtime.spec import UPDATER
from environments.snapshots.models import Snapshot as SnapshotRow
from kimo.core import redis
from kimo.ops.retention import delete_old
from tests.environments.kinds.workspaces.conftest import call
from tests.environments.kinds.workspaces.test_publishing import publish
from tests.support.api import APP, Environment, Snapshot
from tests.support.needs import on_local
from tests.support.runtimes import reconcile, run_porter_tasks
from tests.support.waiting import eventually, later
from tests.support.workspace_files import snapshot_files

pytestmark = on_local


def version(api, **files):
    return api.template(name="app", files=APP["files"] | files)


def read(environment, name):
    answer = call(environment, f"/file?name={name}")
    return answer.text if answer.status_code == 200 else None


def write(environment, name, text):
    call(environment, f"/file?name={name}", "PUT", content=text)


def snapshot_of(runtime, environment):
    snapshot = Snapshot(environment.api, environment.do("snapshot", 201))
    runtime.reconcile_until(environment, lambda: reconcile(snapshot) or snapshot["state"] == "ready")
    return snapshot


def deploy_until_starting(runtime, environment, **body):
    environment.do("deploy", template="app", **body)
    runtime.reconcile_until(environment, lambda: environment["last_update"]["state"] == "starting")


@pytest.fixture
def production(api, runtime):
    version(api, page="1")
    return runtime.settle(api.environment(template="app", env={"A": "good"}), "active")


def test_data_that_comes_back_from_a_copy_outlasts_later_deploys(api, runtime, production):
    write(production, "photo", "customer's")
    copy = api.create("environments", snapshot_id=snapshot_of(runtime, production).id)
    write(staging := runtime.settle(Environment(api, copy), "active"), "page", "2")
    assert (publish(runtime, staging, production)["conflicts"], read(production, "page")) == ([], "2")
    published = snapshot_of(runtime, production)
    production.do("deploy", template="app", replace=True), runtime.settle(production, "active")
    with later(86401):
        delete_old()
    production.do("restore", snapshot_id=published.id)
    for each in (production, Environment(api, api.create("environments", snapshot_id=published.id))):
        runtime.settle(each, "active").do("deploy", template="app"), runtime.settle(each, "active")
        assert (read(each, "page"), read(each, "photo")) == ("1", "customer's")


def test_a_deploy_brings_the_code_back_after_another_environments_snapshot(api, runtime, production):
    write(production, "db", "rows"), version(api, page="2")
    staging = runtime.settle(api.environment(template="app"), "active")
    staging.do("restore", snapshot_id=snapshot_of(runtime, production).id)
    runtime.settle(staging, "active").do("deploy", template="app"), runtime.settle(staging, "active")
    assert (read(staging, "page"), read(staging, "db")) == ("2", "rows")


def test_a_secret_that_is_changed_during_a_deploy_stays_changed(runtime, production):
    production.patch(secret_env={"KEY": "old"}), production.do("deploy", template="app", env={"B": "1"})
    production.patch(secret_env={"KEY": "new"})
    variables = call(runtime.settle(production, "active")).json()["env"]
    assert [variables[name] for name in ("A", "B", "KEY")] == ["good", "1", "new"]


def test_a_snapshot_in_the_middle_of_an_update_has_the_files_of_the_version_that_it_names(
    api, runtime, production
):
    first, update = production["template_digest"], Update.objects.get
    version(api, page="2"), production.do("deploy", template="app")
    eventually(lambda: reconcile(production, porter=update().step == "stage") or update().step == "apply")
    snapshot = Snapshot(api, production.do("snapshot", 201))
    transfers.run_step(update().pk, "test")
    runtime.reconcile_until(production, lambda: reconcile(snapshot) or snapshot["state"] == "ready")
    assert (snapshot["template_digest"], snapshot_files(snapshot)["page"]) == (first, b"1")
    assert read(runtime.settle(production, "active"), "page") == "2"


def test_lowering_snapshot_keep_deletes_the_older_ones_at_once(runtime, production):
    older, newer = snapshot_of(runtime, production), snapshot_of(runtime, production)
    SnapshotRow.objects.update(kept_for="schedule")
    production.patch(snapshot_keep=1)
    assert (older["state"], newer["state"]) == ("deleting", "ready")


def test_a_pending_template_change_does_not_undo_a_publish(api, runtime, production):
    digest = version(api, page="2")["digest"]
    write(staging := runtime.settle(api.environment(template="app"), "active"), "feature", "new")
    production.patch(template="app"), publish(runtime, staging, production)
    assert (read(production, "feature"), production["running_template_digest"]) == ("new", digest)


def test_a_template_that_is_set_while_a_deploy_starts_takes_its_place(api, runtime, production):
    api.template(name="app", command="sleep 600")
    deploy_until_starting(runtime, production)
    version(api, page="3"), production.patch(template="app")
    assert read(runtime.settle(production, "active"), "page") == "3"


@pytest.mark.parametrize("replace", [False, True])
def test_two_failed_deploys_roll_back_to_the_state_before_both(api, runtime, production, replace):
    write(production, "db", "rows")
    version(api, **{"app.py": "raise SystemExit(1)"})
    for _ in range(2):
        deploy_until_starting(runtime, production, env={"A": "bad"}, secret_env={"B": "bad"}, replace=replace)
    variables = call(runtime.settle(production, "active", 60)).json()["env"]
    assert (variables["A"], variables.get("B"), read(production, "db")) == ("good", None, "rows")
    assert not EnvironmentRow.objects.get().sealed_good_variables


def test_a_restore_fails_if_its_snapshot_is_deleted_before_it_is_read(runtime, production):
    snapshot = snapshot_of(runtime, production)
    production.do("restore", snapshot_id=snapshot.id)
    eventually(lambda: reconcile(production, porter=False) or runtime.pod(production, UPDATER).is_running)
    redis.client().delete("porter"), snapshot.delete(), run_porter_tasks()
    eventually(lambda: transfers.run_step(production["last_update"]["id"], "test") or True)
    update = runtime.settle(production, "active")["last_update"]
    assert (update["state"], "has been deleted" in update["reason"]) == ("failed", True)
    assert read(production, "page") == "1"


def test_a_rollback_works_after_the_archive_of_its_version_has_been_removed(api, runtime, production):
    async def packed(page):
        yield seeds.archive({"page": page})

    for page in "23":
        archive = asyncio.run(catalog.add_context(production["organization"], packed(page))).digest
        runtime.template(api, name="app", archive=archive, **APP)
        production.do("deploy", template="app"), runtime.settle(production, "active")
    with later(86401):
        delete_old()
    assert Context.objects.get().digest == archive
    production.do("rollback")
    assert read(runtime.settle(production, "active"), "page") == "2"


def test_a_lost_workspace_is_seeded_again_after_its_source_snapshot_is_deleted(api, runtime, production):
    snapshot = snapshot_of(runtime, production)
    copy = runtime.settle(Environment(api, api.create("environments", snapshot_id=snapshot.id)), "active")
    snapshot.delete(), runtime.settle(snapshot, "deleted")
    copy.do("suspend"), runtime.settle(copy, "suspended")
    shutil.rmtree(runtime.store / "v1" / copy.id)
    assert len(list(restore.adopt_revisions({production.id: ["1"]}, actor="test"))) == 1
    copy.do("wake")
    assert read(runtime.settle(copy, "active"), "page") == "1"


def test_a_deploy_of_the_version_in_a_backup_replaces_the_files_of_a_later_one(api, runtime, production):
    first, rows = production["template_digest"], EnvironmentRow.objects.all()
    backup = rows.values("template", "started_template", "revision", "last_revision", "last_update").get()
    version(api, page="2"), production.do("deploy", template="app"), runtime.settle(production, "active")
    rows.update(**backup)
    assert not list(restore.adopt_revisions({production.id: ["2"]}, actor="test"))
    runtime.settle(production, "suspended").do("deploy", template=f"app@{first}")
    assert read(runtime.settle(production, "active"), "page") == "1"
