"""The data that the last release stored is intact after an upgrade, and its guides still work."""

from datetime import datetime

import pytest

from tests.support import guides
from tests.support.api import APP, Invoice
from tests.support.needs import needs_containers
from tests.support.waiting import eventually
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of
from tests.upgrade import stored

pytestmark = needs_containers

# These fields change with time or with the runtime.
NOT_STORED = {"cost", "last_used_at", "notice"}


def test_the_home_has_every_kind_of_object(upgraded):
    kinds = {each.name for each in (upgraded.home.path / "objects").iterdir()}
    assert kinds >= {"blocks", "contexts", "runs", "sboms"}


@pytest.mark.parametrize("collection", stored.COLLECTIONS)
def test_each_row_is_unchanged_by_the_upgrade(upgraded, collection):
    now = {row["id"]: row for row in upgraded.api.all(collection, limit=1000)}
    assert upgraded.made.rows[collection]
    for row in upgraded.made.rows[collection]:
        expected = {name: value for name, value in row.items() if name not in NOT_STORED}
        if collection == "templates" and (row["image"] or row["containerfile"]):
            expected["user"] = 1000  # It was implied.
        assert {name: now[row["id"]][name] for name in expected} == expected


def test_traces_run_output_logs_sboms_and_invoices_are_the_same_bytes(upgraded):
    made = upgraded.made
    now = {path: made.api.get(path).content for path in made.documents}
    for new_field in (b'"credit_note":null,', b'"charge_at":null,'):
        now[made.invoice.path] = now[made.invoice.path].replace(new_field, b"", 1)
    assert now == made.documents
    for workload, trace in made.traces.items():
        assert workload.trace()[: len(trace)] == trace


def test_an_environment_has_its_files_and_its_secret_and_can_still_write(upgraded):
    environment = upgraded.made.environment
    assert upgraded.request(environment).json()["env"]["TOKEN"] == "hush"
    assert environment.output(stored.LIST_FILES) == upgraded.made.workspace
    assert environment.output("echo too >>private; cat private; ./tool") == "mine\ntoo\nran\n"


def test_an_environment_takes_a_deploy_keeps_its_own_files_and_can_go_back(upgraded):
    environment = upgraded.made.environment
    before = environment.output(stored.LIST_FILES)
    version = environment.api.template(files=APP["files"] | {"new": "page"})
    for verb, body, added in [("deploy", {"template": version["id"]}, "page"), ("rollback", {}, "")]:
        environment.do(verb, **body)
        eventually(lambda: environment["last_update"]["state"] == "done", 90)
        assert environment.output("cat new 2>/dev/null; :") == added
    assert environment.output(stored.LIST_FILES) == before


def test_an_instance_is_back_with_its_flag(upgraded):
    made = upgraded.made
    assert eventually(lambda: upgraded.request(made.endpoint).json()["env"]["FLAG"], 60) == made.flag


def test_an_instance_takes_runs_once_it_has_a_new_pod(upgraded):
    instance = upgraded.made.instance.becomes("Running", 60)
    if upgraded.namespace:  # Only on a cluster does a pod outlast the upgrade.
        assert instance.run("true")["detail"] == "The pod was made without a guest. Restart it"
        instance.do("restart")
    assert instance.output('echo "$FLAG"') == f"{upgraded.made.flag}\n"


def test_a_snapshot_and_a_volume_are_intact_and_a_webhook_has_its_secret(upgraded):
    made = upgraded.made
    fork = made.api.session(snapshot_id=made.snapshot.id, volume_id=made.volume.id).becomes("running", 60)
    assert fork.output(stored.LIST_FILES) == made.files
    assert fork.output(f"cd $VOLUME; {stored.LIST_FILES}; touch private") == made.volume_files
    snapshot = fork.snapshot().becomes("ready", 60)
    received = eventually(
        lambda: [each for each in upgraded.receiver.requests if snapshot.id.encode() in each.body]
    )
    assert received[0].verify(made.webhook["secret"])["data"]["id"] == snapshot.id


def test_versions_with_images_run_as_user_1000_and_a_context_builds_again(upgraded):
    made = upgraded.made
    for version, script, output in (
        (made.built, "cat /greeting greeting", "built\nbuilt\n"),
        (made.private, "ls /usr/bin/python3 2>/dev/null || echo busybox", "busybox\n"),
    ):
        session = made.api.session(template=version["name"]).becomes("running", 60)
        assert session.output(f"id -u; {script}") == f"1000\n{output}"
    again = made.api.version(containerfile="FROM scratch\nCOPY bin /bin", context=made.context)
    again.becomes("ready", 120)


def test_a_session_is_charged_from_the_meters_log_and_on_a_cluster_goes_on_with_its_old_guest(upgraded):
    made = upgraded.made

    def charged_until():
        rows = [row for row in Invoice.draft(made.api).rows() if made.session.id in row.values()]
        return max(datetime.fromisoformat(row["ended_at"]).timestamp() for row in rows)

    eventually(lambda: charged_until() > made.ran_until, 60)
    if upgraded.namespace:
        assert made.session.output("cat note; echo $TOKEN") == "before\nhush\n"
        run = made.session.start("cat", keep_stdin_open=True)
        made.api.put(f"{run.path}/stdin", content=b"streamed").raise_for_status()
        assert run.becomes("succeeded")["stdout"] == "streamed"
        assert made.api.get(made.session.file("note")).text == "before\n"
        upgraded.api.post(f"{made.session.path}:terminate").raise_for_status()
        final_snapshot_of(made.session).becomes("ready", 60)
        assert final_snapshot_files(made.session) == {"note": b"before\n"}
    else:
        assert made.session.becomes("failed")["state_reason"] == "host_failure"


@pytest.mark.parametrize("guide", guides.RELEASED_GUIDES)
def test_the_guides_of_the_release_work_word_for_word(upgraded, release, guide, tmp_path):
    guides.run_guide(upgraded, release, guide, tmp_path, guides.RELEASED_GUIDES)
