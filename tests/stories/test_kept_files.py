"""End-to-end tests of sessions whose files outlast their pods."""

import shlex
import signal
from contextlib import suppress

import psutil
import pytest
from e2b import Sandbox

from kimo.core.db.ids import random_label
from tests.support.api import APP, expect
from tests.support.cli import Cli
from tests.support.e2b import sdk_variables
from tests.support.needs import needs_containers, only_kubernetes
from tests.support.waiting import eventually, run_concurrently
from tests.support.workspace_files import final_snapshot_files, final_snapshot_of

MEMORY_HOG = ["python3", "-c", "import time; held = b'x' * 200 * 2**20; time.sleep(99)"]


def wait_for_saved_files(session):
    eventually(lambda: final_snapshot_of(session)["state"] == "ready", 90)
    return final_snapshot_files(session)


def test_a_named_sandbox_is_woken_by_a_run_a_file_call_a_request_and_the_cli(stack):
    name = f"s{random_label(8)}"
    path, session = f"sessions/{name}", stack.session(APP, name=name, public=True)
    url, kimo = session.url, Cli(stack.origin, stack.api.key)
    session.output("echo mine >work")
    calls = [
        lambda: stack.api.create(f"{path}/runs?wait=60", command="cat work")["stdout"],
        lambda: stack.api.get(f"{path}/files/work").text,
        lambda: stack.request(url, "/file?name=work").text,
        lambda: kimo("cp", f"{name}:work", "-").stdout,
    ]
    for call in calls:
        expect(stack.api.post(f"{path}:terminate"), 200)  # Its files are still being saved.
        assert run_concurrently(call, call) == ["mine\n"] * 2 if call is not calls[-1] else call() == "mine\n"
    assert len([each for each in stack.api.all("sessions") if each["name"] == name]) == len(calls) + 1
    kimo("sessions", "terminate", name)
    assert kimo.json("sessions", "create", "--name", name)["template"] == session["template"]
    kimo("sessions", "terminate", name), kimo("sessions", "delete", name)
    assert kimo.json("sessions", "create", "--name", name)["template"] == "base"


@only_kubernetes
def test_where_the_kernel_kills_the_whole_container_the_workspace_survives(stack, stand_in):
    command = f"until [ -e work ]; do sleep 0.1; done; {shlex.join(MEMORY_HOG)}"
    session = stack.session({"tier": 4, "command": command})
    run = session.run("echo mine >work; sleep 99")
    assert (run["reason"], session.ending()) == ("oom", ("failed", "oom"))
    assert wait_for_saved_files(session) == {"work": b"mine\n"}


@needs_containers
def test_out_of_memory_ends_the_process_and_not_the_sandbox(stack):
    session = stack.session({"tier": 4})
    session.output("echo mine >work")
    bystander, run = session.start("until [ -e go ]; do sleep 0.1; done"), session.run(MEMORY_HOG)
    assert (run["state"], run["reason"]) == ("failed", "oom")
    assert (session["state"], session.output("cat work; touch go")) == ("running", "mine\n")
    bystander.becomes("succeeded")
    assert session.run("kill -9 $$")["reason"] != "oom"


def test_a_workspace_past_its_disk_ends_its_session_and_is_kept(stack):
    session = stack.session()
    session.start(
        "echo mine >work; for n in $(seq 8); do fallocate -l 100M large$n; sleep 1; done; sleep 100"
    )
    assert session.becomes("stopped", 90)["state_reason"] == "policy_violation"
    final_snapshot_of(session).becomes("ready", 90)
    again = stack.session(restart_of=session.id, tier=2)
    assert again.output("cat work") == "mine\n"


def test_the_files_of_a_workspace_that_cannot_be_captured_can_be_read_and_fixed(stack):
    session = stack.session(final_snapshot=True)
    session.output(f"echo mine >work; mkdir -p {'d/' * 600}"), session.delete()
    eventually(lambda: session["workspace_kept_until"], 60)
    assert stack.api.get(session.file("work")).text == "mine\n"
    expect(stack.api.delete(session.file("d")), 200), session.snapshot()
    assert wait_for_saved_files(session) == {"work": b"mine\n"}


@needs_containers
@pytest.mark.timeout(400)
def test_local_sessions_keep_their_files_through_ctrl_c_and_sigkill(new_stack, tmp_path, monkeypatch):
    def start_sessions_with_files(count, **body):
        sessions = [stack.api.session(**body) for _ in range(count)]
        for session in sessions:
            session.becomes("running", 90).output(f"echo {session.id} >work")
        return sessions

    with new_stack(tmp_path) as stack:
        deleted, (running, paused) = (
            start_sessions_with_files(8, final_snapshot=True),
            start_sessions_with_files(2),
        )
        for name, value in sdk_variables(stack, stack.api.key).items():
            monkeypatch.setenv(name, value)
        sandbox = Sandbox.create(envs={"GREETING": "hello"})
        sandbox.files.write("work", "kept"), sandbox.pause()
        paused.do("pause"), run_concurrently(*(session.delete for session in deleted))
        assert stack.stop() == 0
        stack.start()
        (killed,) = start_sessions_with_files(1)
        for process in reversed(stack.processes()):  # This simulates a power cut, except for the page cache.
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        stack.up.wait(), stack.start()
        for session in (*deleted, running, paused, killed):
            assert wait_for_saved_files(session) == {"work": f"{session.id}\n".encode()}
        assert {session.becomes("stopped")["state_reason"] for session in deleted} == {"client_delete"}
        eventually(lambda: not list(stack.home.workspaces.glob("sessions/v1/*")), 60)
        assert sandbox.connect().commands.run("echo $GREETING $(cat work)").stdout == "hello kept\n"
        assert not stack.crashes()
