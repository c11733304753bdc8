"""End-to-end tests of deploys, rollbacks, publishes and snapshots of environments."""

import os
import subprocess
import tarfile

import pytest

from kimo.core.db.ids import random_label
from tests.support.api import APP, Environment, Snapshot, expect
from tests.support.cli import Cli
from tests.support.needs import needs_containers, only_local
from tests.support.waiting import eventually, throughout
from tests.support.workspace_files import snapshot_files

SOURCE = APP["files"]["app.py"]
SAVER = """import pathlib, signal, sys, time
def save(*_):
    time.sleep(0.5), pathlib.Path("saved").write_text("yes"), sys.exit()
signal.signal(signal.SIGTERM, save)
exec(open("app.py").read())"""
BANK = """import itertools, os, random, sqlite3
os.makedirs("many"), [open(f"many/{n}", "w").close() for n in range(3000)]
db = sqlite3.connect("bank", isolation_level=None)
db.executescript("PRAGMA synchronous = off; CREATE TABLE a (n, amount, padding)")
db.executemany("INSERT INTO a VALUES (?, 100, ?)", [(n, "x" * 3000) for n in range(500)])
open("open", "w").close()
for number in itertools.count():
    open(f"many/scratch{number}", "w").close()
    moves = (f"UPDATE a SET amount = amount {sign} 1 WHERE n = {random.randrange(500)};" for sign in "+-")
    db.executescript(f"BEGIN; {''.join(moves)} COMMIT")
    os.unlink(f"many/scratch{number}")"""
TOTAL = "import sqlite3; print(*sqlite3.connect('bank').execute('SELECT sum(amount) FROM a').fetchone())"


@pytest.fixture
def kimo(stack):
    return Cli(stack.origin, stack.api.key, KIMO_HOME=None)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / f"a{random_label(8)}").mkdir()
    (folder / "Procfile").write_text("web: python3 -S app.py"), (folder / "app.py").write_text(SOURCE)
    return folder


def read(stack, environment, name):
    answer = stack.request(environment, f"/file?name={name}")
    return answer.content if answer.status_code == 200 else answer.status_code


def test_an_app_is_deployed_updated_broken_and_rolled_back_and_keeps_its_data(stack, kimo, folder):
    image = os.urandom(2**20)
    for name, content in {
        "logo.png": image,
        "page": b"1",
        "old": b"",
        "notes": b"",
        ".env": b"A=hush",
    }.items():
        (folder / name).write_bytes(content)
    first = kimo("deploy", folder, "--public", "--env-file", folder / ".env")
    environment = Environment(stack.api, kimo.json("environments", "show", folder.name))
    assert (first.stdout, "Left out (secrets): .env" in first.stderr) == (f"{environment.url}\n", True)
    assert [read(stack, environment, name) for name in ("logo.png", ".env")] == [image, 404]
    for name in ("data", "notes"):
        stack.request(environment, f"/file?name={name}", "PUT", content=b"mine")

    (folder / "page").write_text("2"), (folder / "notes").write_text("theirs"), (folder / "old").unlink()
    assert "has changed them: notes" in kimo("deploy", folder).stderr
    assert [read(stack, environment, name) for name in ("page", "old", "notes")] == [b"2", 404, b"mine"]
    good = environment["running_template_digest"]

    (folder / "app.py").write_text("raise SystemExit('no settings')")
    error_text = kimo.error("deploy", folder, "--secret-env", "A=wrong")
    assert all(each in error_text for each in ("did not become ready", "no settings", "Rolled back")), (
        error_text
    )
    assert (environment["running_template_digest"], read(stack, environment, "page")) == (good, b"2")
    assert stack.request(environment).json()["env"]["A"] == "hush"

    environment.do("suspend"), kimo("rollback", folder.name)
    assert [read(stack, environment, name) for name in ("page", "old", "data")] == [b"1", b"", b"mine"]
    assert "no earlier version" in kimo.error("rollback", folder.name)
    causes = [(each["cause"], each["state"]) for each in kimo.json("environments", "updates", folder.name)]
    assert causes[:3] == [("rollback", "done"), ("rollback", "done"), ("deploy", "failed")]


@only_local
def test_a_first_deploy_from_git_that_crashes_says_why_and_the_next_fixes_it(stack, kimo, folder):
    def commit():
        git = "git -c user.name=a -c user.email=a@example.com"
        subprocess.run(
            f"git init -qb main; git add .; {git} commit -qm A", shell=True, cwd=folder, check=True
        )

    (folder / "app.py").write_text("import missing"), commit()
    assert "No module named 'missing'" in kimo.error("deploy", folder.as_uri(), "--public")
    (folder / "app.py").write_text(SOURCE), commit()
    url = kimo("deploy", f"{folder.as_uri()}#main").stdout.strip()
    assert [read(stack, url, name) for name in ("app.py", ".git/HEAD")] == [SOURCE.encode(), 404]


def test_a_new_template_version_brings_its_files_at_the_next_start(stack):
    def version(text):
        return stack.api.template(name=name, files=APP["files"] | {"page": text})

    name = f"t{random_label(8)}"
    old, environment = version("old"), stack.environment(template=name).becomes("active")
    stack.request(environment, "/file?name=data", "PUT", content=b"mine")
    new = version("new")
    shown = environment.patch(template=name)
    assert (shown["running_template_digest"], shown["template_digest"]) == (old["digest"], new["digest"])
    environment.do("suspend")
    assert [read(stack, environment, name) for name in ("page", "data")] == [b"new", b"mine"]
    assert environment["running_template_digest"] == new["digest"]


def test_a_crashing_app_is_fixed_through_the_files_api(stack):
    environment = stack.environment({"files": {"app.py": "oops"}})
    eventually(lambda: "oops" in environment["last_logs"], 60)
    assert stack.api.get(environment.file("app.py")).text == "oops"
    expect(stack.api.put(environment.file("app.py"), content=SOURCE.encode()), 200)
    environment.becomes("active", 120)


def test_a_publish_is_consistent_keeps_the_targets_files_and_can_be_undone(stack, kimo):
    source = stack.environment().becomes("active")
    target = stack.environment(template=source["template"], name=random_label(8)).becomes("active")
    target.output("echo mine >own"), source.output("echo secret >shut; chmod 0 shut; ln -s /etc link")
    source.start(["python3", "-c", BANK]), eventually(lambda: read(stack, source, "open") == b"", 60)
    published = kimo.json("environments", "publish", source.id, "--to", target.id)["publication"]
    assert (published["state"], published["conflicts"]) == ("done", [])
    assert target.output(["python3", "-c", TOTAL]) == "50000\n"
    eventually(lambda: [pod["role"] for pod in target.pods(helpers=True)] == ["main"])
    assert target.output("cat own; stat -c %a shut; readlink link").split() == ["mine", "0", "/etc"]
    kimo("environments", "restore", target.id, published["undo_snapshot_id"])
    assert target.output("ls").split() == ["app.py", "own"]


def test_environment_snapshots_are_taken_listed_restored_downloaded_and_copied(stack, kimo, tmp_path):
    environment = stack.environment().becomes("active")
    environment.output("echo one >data")
    awake = kimo.json("environments", "snapshot", environment.id)
    environment.output("echo two >data"), environment.do("suspend")
    asleep = kimo.json("environments", "snapshot", environment.id, "--name", name := random_label(8))
    assert (environment["status"], snapshot_files(Snapshot(stack.api, asleep))["data"]) == (
        "suspended",
        b"two\n",
    )
    listed = kimo.json("snapshots", "list", "--environment", environment.id)
    assert [each["id"] for each in listed] == [asleep["id"], awake["id"]]

    undo_id = kimo.json("environments", "restore", environment.id, awake["id"])["last_update"][
        "undo_snapshot_id"
    ]
    assert read(stack, environment, "data") == b"one\n"
    kimo("snapshots", "download", undo_id, tmp_path / "undo.tar")
    with tarfile.open(tmp_path / "undo.tar") as tar:
        assert tar.extractfile("data").read() == b"two\n"
    copy = kimo.json("environments", "create", "--snapshot", name, "--public")
    assert read(stack, copy["url"], "data") == b"two\n"


@needs_containers
def test_an_app_has_time_to_save_under_a_shell_or_a_start_script(stack):
    files = APP["files"] | {"saver.py": SAVER, "start.sh": "#!/bin/sh\npython3 saver.py\necho over"}
    commands = ["python3 saver.py; echo over", "./start.sh", ["./start.sh"]]
    environments = [stack.environment({"command": command, "files": files}) for command in commands]
    for environment in environments:
        environment.becomes("active", 60).do("suspend")
    assert [read(stack, environment, "saved") for environment in environments] == [b"yes"] * 3


def test_a_slow_start_outlasts_its_timers(stack):
    environment = stack.environment({"command": "sleep 8; exec python3 app.py"}, ttl=3)
    assert environment.becomes("suspended", 90).states() == ["starting", "active", "suspended"]


def test_a_busy_cpu_keeps_an_environment_awake_up_to_max_busy_s(stack):
    busy = {"command": "while :; do :; done & exec python3 app.py", "max_busy_s": 10, "stop_grace_s": 1}
    environment = stack.environment(busy, ttl=1).becomes("active")
    assert "busy for its max_busy_s, 10 s" in environment.becomes("suspended", 60)["reason"]


def test_an_app_that_reports_work_stays_awake_until_it_stops(stack):
    definition = {"idle_paths": ["/file?name=status"], "files": APP["files"] | {"status": '{"busy": true}'}}
    environment = stack.environment(definition, ttl=1).becomes("active")
    throughout(lambda: environment["status"] == "active", 6)
    environment.output("echo '{\"busy\": false}' >status")
    environment.becomes("suspended")
