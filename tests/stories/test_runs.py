"""End-to-end tests of running commands in a session."""

import hashlib
import re
import time

import pytest

from tests.cluster.node.images import BUSYBOX
from tests.support.api import COUNT_SLEEP_PROCESSES, Run, expect, status_and_code
from tests.support.needs import only_kubernetes
from tests.support.waiting import eventually, run_concurrently, throughout

KIMO_PROCESSES = ("web", "gateway", "worker", "courier", "porter", "beat", "watcher")


@pytest.fixture
def session(stack):
    return stack.session(env={"FROM_SESSION": "s", "BOTH": "session"}, secret_env={"TOKEN": "hush"})


@pytest.mark.quick
def test_a_command_gets_its_arguments_env_cwd_and_stdin_and_reports_its_result(session):
    result = session.run("echo out; echo err >&2; exit 3")
    assert [result[name] for name in ("state", "reason", "exit_code", "stdout", "stderr", "truncated")] == [
        *("failed", "exited", 3, "out\n", "err\n", False)
    ]
    assert Run(session.api, result).states() == ["queued", "running", "failed"]
    assert session.output(["printf", "%s|", "a b", "$HOME", "'; exit 1"]) == "a b|$HOME|'; exit 1|"
    assert session.output("echo $FROM_SESSION $BOTH $TOKEN", env={"BOTH": "run"}) == "s run hush\n"
    assert session.output("mkdir -p a/b; test $PWD = $WORKSPACE") == ""
    assert session.output("pwd", cwd="a/b").endswith("workspace/a/b\n")
    assert session.output("wc -c", stdin="é" * 200_000) == "400000\n"
    assert session.output("cat") == session.output("true", stdin="x" * 500_000) == ""
    assert session.output("echo $PATH", env={"PATH": "/nope"}, cwd=None, stdin=None) == "/nope\n"
    assert session.run("kill -9 $$")["exit_code"] == 137
    for body, culprit in [({"command": ["nope"]}, "nope"), ({"command": "true", "cwd": "gone"}, "gone")]:
        result = session.run(**body)
        assert (result["state"], result["reason"], result["exit_code"]) == ("failed", "start_error", None)
        assert f"{culprit}: No such file" in result["detail"]
    list_command_lines = (
        "for each in /proc/[0-9]*; do [ $each = /proc/$$ ] || tr '\\0' ' ' <$each/cmdline; echo; done"
    )
    guest_processes = [
        line
        for line in session.output(list_command_lines).splitlines()
        if "kimo-guest" in line or "while" in line
    ]
    assert guest_processes
    ours = [
        each for each in guest_processes if "bwrap" not in each
    ]  # The test cluster's bwrap is not part of a pod.
    assert not re.search("python|server|main|sleep|tail", "".join(ours))
    assert session.output("kill $PPID; echo unmoved") == "unmoved\n"
    variables = session.output("env")
    assert "SECRET" not in variables
    assert session.api.key not in variables


def test_a_timeout_or_a_cancel_kills_the_whole_tree_and_an_exit_leaves_daemons(session):
    result = session.run("echo so far; sleep 100 & (setsid sleep 100 &); sleep 100", timeout_ms=500)
    assert (result["state"], result["reason"], result["stdout"]) == ("timed_out", "timeout", "so far\n")
    assert session.output(COUNT_SLEEP_PROCESSES) == "0\n"

    run = session.start("sleep 100 & (setsid sleep 100 &); echo begun; wait")
    eventually(lambda: (run["stdout"], session.output(COUNT_SLEEP_PROCESSES)) == ("begun\n", "2\n"))
    assert (run.delete()["state"], run["reason"], run["stdout"]) == ("cancelled", "client_delete", "begun\n")
    eventually(lambda: session.output(COUNT_SLEEP_PROCESSES) == "0\n")
    assert status_and_code(session.api.delete(run.path)) == (409, "invalid_state_transition")

    assert session.output("(sleep 0.3; echo unheard; echo alive >proof; sleep 100) & echo left") == "left\n"
    eventually(lambda: session.output("cat proof") == "alive\n")


def test_runs_wait_for_the_session_and_for_a_slot_in_order(stack):
    session = stack.api.session(run_slots=2)
    holders = [session.start(f"until [ -e go{n} ]; do sleep 0.05; done") for n in range(2)]
    waiting = [session.start(f"echo {n} >>order") for n in range(4)]
    for holder in holders:
        holder.becomes("running")
    throughout(lambda: {run["state"] for run in waiting} == {"queued"}, 0.5)
    assert waiting.pop(1).delete()["state"] == "cancelled"
    expect(stack.api.put(session.file("go0")), 200)
    waiting[-1].becomes("succeeded")
    assert (stack.api.get(session.file("order")).text, holders[1]["state"]) == ("0\n2\n3\n", "running")
    listed = stack.api.all(f"{session.path}/runs", state="succeeded")
    assert [each["id"] for each in listed] == [run.id for run in reversed([holders[0], *waiting])]


def test_output_is_followed_live_and_kept_byte_for_byte(stack, session):
    run = session.start("echo first; until [ -e go ]; do sleep 0.05; done; cat data; printf '\\377\\0' >&2")
    data = hashlib.shake_128(b"").digest(1_000_000)
    with stack.api.stream("GET", f"{run.path}/stdout", params={"follow": True}) as answer:
        chunks = answer.iter_raw()
        assert (next(chunks), run["state"]) == (b"first\n", "running")
        stack.api.put(session.file("data"), content=data), stack.api.put(session.file("go"))
        assert b"".join(chunks) == data
    session.delete(), session.becomes("stopped")
    assert (run["state"], run["truncated"], run["output_capped"]) == ("succeeded", True, False)
    head = (b"first\n" + data)[: 2**16].decode(errors="replace")
    assert run["stdout"] in (head, head[:-1])
    for offset in (0, 6, 2**16, 2**16 + 2**18 + 1, 999_000, 1_000_006, 2**40):
        assert stack.api.get(f"{run.path}/stdout?offset={offset}").content == (b"first\n" + data)[offset:]
    assert stack.api.get(f"{run.path}/stderr").content == b"\xff\0"
    assert len(list(stack.home.path.glob(f"objects/runs/v1/{run.id}/*"))) == 3


def test_endless_output_stops_at_the_cap(stack, session):
    session.output("true")
    guest_memory = "grep VmRSS /proc/$PPID/status | tr -dc 0-9"
    before = {name: stack.process(name).memory_info().rss for name in KIMO_PROCESSES}
    run = session.start("yes")
    eventually(lambda: run["output_capped"] and run["stdout_bytes"] == 16 * 2**20)
    throughout(lambda: (run["state"], run["stdout_bytes"]) == ("running", 16 * 2**20), 1)
    assert int(session.output(guest_memory)) < 64 * 2**10
    run.delete()
    assert stack.api.get(f"{run.path}/stdout").content == b"y\n" * 2**23
    assert sum(path.stat().st_size for path in stack.home.path.glob(f"objects/runs/v1/{run.id}/*")) < 2**24
    assert max(stack.process(name).memory_info().rss - before[name] for name in KIMO_PROCESSES) < 50 * 2**20


def test_a_run_outlasts_the_death_of_every_process(stack, session):
    run = session.start("echo once >>count; for n in 1 2 3 4 5 6 7 8; do echo $n; sleep 0.25; done; exit 7")
    eventually(lambda: run["stdout"])
    with stack.supervisor_frozen():
        for process in map(stack.process, KIMO_PROCESSES):
            process.kill()
        time.sleep(2.5)  # The command ends while all of Kimo's processes are down.
    eventually(lambda: run["state"] == "failed", 90)
    assert (run["exit_code"], run["stdout"].split()) == (7, list("12345678"))
    assert session.output("cat count") == "once\n"


def test_twenty_threads_get_their_own_output_while_others_list_pods(stack):
    sessions = [stack.api.session(run_slots=8) for _ in range(3)] + [stack.environment()]

    def command(number):
        return lambda: [sessions[number % 4].output(f"yes {number} | head -2000") for _ in range(2)]

    def listing():
        return [bool(stack.api.all("pods")) for _ in range(5)]

    results = run_concurrently(*map(command, range(20)), listing, listing)
    assert results[:20] == [[f"{number}\n" * 2000] * 2 for number in range(20)]
    assert all(isinstance(each, list) for each in results[20:])


def test_a_run_wakes_an_environment_and_keeps_it_awake(stack):
    environment = stack.sleeping(ttl=2)
    assert environment.output("sleep 3.5; echo kept >note; ls") == "app.py\nnote\n"
    assert environment.states()[-3:] == ["suspended", "starting", "active"]
    environment.becomes("suspended")
    assert stack.api.get(environment.file("note")).text == "kept\n"
    environment.patch(agent_ttl_s=60)
    terminal = stack.api.create(f"{environment.path}/terminals", command="cat note")
    assert (
        stack.api.get(f"{environment.path}/terminals/{terminal['id']}/output?follow=true").text == "kept\r\n"
    )

    assert environment.run("kill -9 $PPID; sleep 100")["reason"] == "guest_panic"
    run = environment.start("echo again; sleep 100")
    eventually(lambda: run["stdout"] == "again\n")
    environment.do("suspend")
    assert (run["state"], run["reason"]) == ("cancelled", "session_ended")


@only_kubernetes
def test_runs_files_and_terminals_work_in_an_image_with_only_busybox(stack, busybox):
    session = stack.session({"image": BUSYBOX})
    assert session.run("command -v python3 python || ls /usr /lib")["state"] == "failed"
    expect(stack.api.put(session.file("hello.sh"), content="echo hello $1", params={"mode": "755"}), 200)
    assert (
        session.output("./hello.sh you | tee said")
        == stack.api.get(session.file("said")).text
        == "hello you\n"
    )
    terminal = stack.api.create(f"{session.path}/terminals", command="tty")
    output = stack.api.get(f"{session.path}/terminals/{terminal['id']}/output?follow=true")
    assert output.text.startswith("/dev/pts/")


def test_a_terminal_can_be_left_and_attached_again(stack, session):
    api = stack.api
    request = {"json": {"cols": 100, "rows": 30}, "headers": {"Idempotency-Key": "once"}}
    terminal, _ = (expect(api.post(f"{session.path}/terminals", **request), 201) for _ in range(2))
    path, screen = f"{session.path}/terminals/{terminal['id']}", bytearray()

    def type_until(text, expected):
        start = len(screen)
        with api.stream("GET", f"{path}/output", params={"follow": True, "offset": start}) as attached:
            assert attached.headers["Kimo-Offset"] == str(start)
            for _ in range(2):
                expect(
                    api.post(f"{path}:write", json={"text": text}, headers={"Idempotency-Key": "key"}), 200
                )
            for chunk in attached.iter_raw():
                screen.extend(chunk)
                if expected in screen[start:]:
                    return
        raise AssertionError(screen)

    type_until("kept=4$((1+1)); stty size\n", b"30 100")
    expect(api.post(f"{path}:resize", json={"cols": 50, "rows": 20}), 200)
    type_until("stty size; sh -c 'echo wait$((1+1)); exec sleep 100'\n", b"wait2")
    session.do("pause"), session.do("resume")
    type_until("\x03", b"^C")
    type_until("sh -c 'echo wait$((1+2)); exec sleep 100'\n", b"wait3")
    expect(api.post(f"{path}:signal", json={"signal": "term"}), 200)
    type_until("sleep 100 & echo $kept $TOKEN\n", b"42 hush")
    assert screen.count(b"20 50") == screen.count(b"30 100") == 1
    assert b"Stopped" not in screen
    assert api.get(f"{path}/output").content.startswith(screen)
    assert [(each["id"], each["exit_code"]) for each in api.all(f"{session.path}/terminals")] == [
        (terminal["id"], None)
    ]
    expect(api.post(f"{path}:signal", json={"signal": "kill"}), 200)
    eventually(lambda: api.read(path)["exit_code"] == 137)
    assert status_and_code(api.post(f"{path}:write", json={"text": "x"})) == (409, "invalid_state_transition")
    eventually(lambda: session.output(COUNT_SLEEP_PROCESSES) == "1\n")
    expect(api.delete(path), 200)
    assert session.output(COUNT_SLEEP_PROCESSES) == "0\n"
    assert status_and_code(api.get(path)) == (404, "not_found")
    assert status_and_code(api.post(f"{session.path}/terminals", json={"command": ["nope"]})) == (
        400,
        "invalid_request",
    )
