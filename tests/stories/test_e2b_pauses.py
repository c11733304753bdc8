"""Tests with the E2B SDK that a sandbox lasts through its pauses, and can be copied."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import e2b
import psycopg
import pytest
from e2b import Sandbox, SandboxQuery, SandboxState

from tests.support.api import Session
from tests.support.e2b import request_port, seconds_left, session_of
from tests.support.needs import only_local
from tests.support.waiting import eventually, free_port

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def list_ids(*states):
    return [each.sandbox_id for each in Sandbox.list(SandboxQuery(state=list(states) or None)).next_items()]


def let_the_hour_pass(stack, api, sandbox):
    with psycopg.connect(stack.home.database_url) as database:
        moved = database.execute(
            "UPDATE sandboxes_session SET idle_at = now() WHERE state = 'paused' AND line_id = %s",
            [sandbox.sandbox_id],
        )
        assert moved.rowcount == 1
    wait_for_loss_of_memory(api)


def wait_for_loss_of_memory(api):
    eventually(lambda: not api.all("sessions", state="paused"))


def live_snapshots(api):
    return [each for each in api.all("snapshots") if each["state"] not in ("deleted", "deleting", "error")]


def test_a_paused_sandbox_is_copied_and_outlasts_its_hour_and_its_pod(stack, agent_api):
    sandbox = Sandbox.create(envs={"GREETING": "hello", "KEPT": "yes"}, metadata={"user": "a"})
    session = session_of(agent_api, sandbox)
    counter = sandbox.commands.run("while echo >>ticks; do sleep 0.02; done", background=True, timeout=0)
    eventually(lambda: sandbox.files.exists("ticks"))
    sandbox.pause()

    first, second = sandbox.create_snapshot(), sandbox.create_snapshot()
    sizes = {agent_api.read(f"snapshots/{each.snapshot_id}")["size_bytes"] for each in (first, second)}
    assert (len(sizes), session.states()[-2:]) == (1, ["running", "paused"])
    eventually(lambda: session["state_detail"] == "Paused on request")
    assert [each.pid for each in sandbox.connect().commands.list()] == [counter.pid]

    sandbox.files.write("note", "one")
    sandbox.pause(), let_the_hour_pass(stack, agent_api, sandbox)
    info = sandbox.get_info()
    assert (info.state, info.metadata, info.paused_expires_at) == (SandboxState.PAUSED, {"user": "a"}, None)
    assert (list_ids(SandboxState.PAUSED), sandbox.pause()) == ([sandbox.sandbox_id], False)
    assert request_port(stack, sandbox, 8000).status_code == 503
    copy = Sandbox.create(sandbox.create_snapshot().snapshot_id, envs={"GREETING": "bye"})
    assert copy.commands.run("echo $GREETING $KEPT $(cat note)").stdout == "bye yes one\n"
    copy.kill()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: Sandbox.connect(sandbox.sandbox_id, timeout=200), range(3)))
    assert sandbox.commands.run("echo $GREETING $(cat note); echo two >note").stdout == "hello one\n"
    assert (list_ids(), sandbox.get_info().template_id) == ([sandbox.sandbox_id], "base")
    assert (100 < seconds_left(sandbox) <= 200, sandbox.commands.list()) == (True, [])

    sandbox.pause()
    [later] = agent_api.all("sessions", live=True)
    stack.delete_pod(Session(agent_api, later))
    wait_for_loss_of_memory(agent_api)
    assert sandbox.connect().files.read("note") == "two\n"

    sandbox.set_timeout(0)
    assert (list_ids(), sandbox.kill()) == ([], False)
    charged = {each["id"] for each in live_snapshots(agent_api) if not each["free"]}
    assert charged == {each.snapshot_id for each in sandbox.list_snapshots().next_items()}
    assert len(charged) == 3


@only_local
def test_a_sandbox_pauses_at_its_timeout_and_resumes_on_a_request(stack, agent_api):
    port, lifecycle = free_port(), {"on_timeout": "pause", "auto_resume": True}
    sandbox = Sandbox.create(lifecycle=lifecycle, network={"allow_public_traffic": False})
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    sandbox.files.write("index.html", "kept")
    sandbox.commands.run(f"python3 -S -m http.server {port}", background=True, timeout=0)
    eventually(lambda: request_port(stack, sandbox, port, headers=token).text == "kept")

    sandbox.set_timeout(1)
    session_of(agent_api, sandbox).becomes("paused")
    other = Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "mode": "filesystem"}})
    wrong = {"E2B-Traffic-Access-Token": other.traffic_access_token}
    assert (request_port(stack, sandbox, port, headers=wrong).status_code, sandbox.is_running()) == (
        403,
        False,
    )
    assert request_port(stack, sandbox, port, headers=token).text == "kept"
    assert 200 < seconds_left(sandbox) <= 300

    sandbox.pause(), let_the_hour_pass(stack, agent_api, sandbox)
    assert stack.http.get(sandbox.download_url("index.html")).text == "kept"
    boot_id = sandbox.files.read(BOOT_ID)
    assert sandbox.pause(mode="filesystem")
    assert (sandbox.commands.run("cat index.html").stdout, sandbox.files.read(BOOT_ID) != boot_id) == (
        "kept",
        True,
    )

    other.files.write("note", "text"), other.set_timeout(0)
    with pytest.raises(e2b.SandboxNotRunningException, match="paused"):
        other.files.read("note")
    other.set_paused_retention(7200)
    expiry = other.get_info().paused_expires_at
    assert timedelta(minutes=110) < expiry - datetime.now(UTC) <= timedelta(hours=2)
    final = agent_api.read(f"snapshots/{session_of(agent_api, other)['final_snapshot_id']}")
    assert abs(datetime.fromisoformat(final["expires_at"]) - expiry) < timedelta(seconds=1)
    assert other.connect().files.read("note") == "text"

    other.pause()
    with pytest.raises(e2b.SandboxException, match="size that keeps memory"):
        other.connect(on_resume={"memory_mb": 2048})
    assert other.connect(on_resume={"action": "reboot", "memory_mb": 2048}).get_info().memory_mb >= 2048

    other.pause(mode="filesystem")
    assert (other.kill(), other.kill(), sandbox.kill(), list_ids()) == (True, False, True, [])
    assert [each for each in live_snapshots(agent_api) if not each["free"]] == []


@only_local
def test_forks_have_the_files_and_the_variables_or_say_why_they_could_not_start(agent_api):
    sandbox = Sandbox.create(envs={"GREETING": "hello"}, metadata={"user": "a"})
    sandbox.files.write("note", "text")
    agent_api.patch("projects/" + agent_api.all("projects")[0]["id"], json={"max_sessions": 2})

    fork, failure = sandbox.fork(count=2, timeout=100)

    assert fork.commands.run("echo $GREETING $(cat note); rm note").stdout == "hello text\n"
    assert (sandbox.files.read("note"), fork.get_info().metadata) == ("text", {"user": "a"})
    assert (type(failure), "max_sessions" in str(failure)) == (e2b.RateLimitException, True)
    assert (sandbox.list_snapshots().next_items(), seconds_left(fork) <= 100) == ([], True)
    assert [each["free"] for each in live_snapshots(agent_api)] == [True]
