"""End-to-end tests of streamed stdin and followed logs."""

import hashlib
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.support.api import APP, expect, status_and_code
from tests.support.needs import only_local
from tests.support.waiting import eventually

CONFLICT = (409, "invalid_state_transition")
TICKS = 'i=0; while echo "$((i += 1))"; do sleep 0.02; done'


def put_stdin(run, content, key=None, **options):
    headers, timeout = {"Idempotency-Key": key} if key else {}, options.pop("timeout", 60)
    return run.api.put(f"{run.path}/stdin", content=content, params=options, headers=headers, timeout=timeout)


def stdout_of(run):
    return run.becomes("succeeded")["stdout"]


def wait_for_file(name):
    return f"until [ -e $WORKSPACE/{name} ]; do sleep 0.05; done"


@contextmanager
def following(workload, **query):
    with workload.api.stream("GET", f"{workload.path}/logs", params={"follow": True, **query}) as answer:
        assert (answer.status_code, answer.headers["Content-Type"]) == (200, "application/octet-stream")
        yield answer.iter_lines()


def read_lines(lines, count):
    return [next(lines) for _ in range(count)]


def test_stdin_is_binary_and_waits_for_a_queued_run_and_a_slow_reader(stack):
    session, block, sent = stack.session(run_slots=1), os.urandom(2**20), []
    first = session.start(wait_for_file("start"))
    run = session.start(f"{wait_for_file('read')}; sha256sum", keep_stdin_open=True)

    def body():
        for number in range(200):
            sent.append(number)
            yield block

    with ThreadPoolExecutor() as pool:
        putting = pool.submit(put_stdin, run, body())
        eventually(lambda: sent)
        assert (first["state"], run["state"]) == ("running", "queued")
        stack.api.put(session.file("start"))
        run.becomes("running")
        assert len(sent) < 50, "Nothing buffers what the command has not read"
        stack.api.put(session.file("read"))
        assert expect(putting.result(), 200) == {"bytes": 200 * 2**20}
    assert stdout_of(run).split()[0] == hashlib.sha256(block * 200).hexdigest()
    assert status_and_code(put_stdin(run, b"late")) == CONFLICT


def test_stdin_ends_with_the_command_or_its_input(stack):
    session, plenty = stack.session(), [bytes(2**20)] * 20
    early = session.start("head -c 3", keep_stdin_open=True)
    assert (status_and_code(put_stdin(early, iter([b"abc", *plenty]))), stdout_of(early)) == (CONFLICT, "abc")

    closed_stdin = session.start("exec <&-; sleep 100", keep_stdin_open=True)
    assert (status_and_code(put_stdin(closed_stdin, iter(plenty))), closed_stdin["state"]) == (
        CONFLICT,
        "running",
    )
    assert status_and_code(put_stdin(session.start("sleep 100"), b"not asked for")) == CONFLICT

    stuck = session.start("head -c 1; sleep 100", keep_stdin_open=True)
    with ThreadPoolExecutor() as pool:
        putting = pool.submit(put_stdin, stuck, iter(plenty))
        eventually(lambda: stuck["stdout_bytes"])
        stuck.delete()
        assert status_and_code(putting.result()) == CONFLICT

    both = {"command": "cat", "stdin": "a", "keep_stdin_open": True}
    assert status_and_code(stack.api.post(f"{session.path}/runs", json=both)) == (400, "invalid_request")


def test_a_chunk_with_an_idempotency_key_is_written_once_and_a_cut_stream_cancels_the_run(stack):
    session, piece = stack.session(), os.urandom(2**21)
    run = session.start(f"{wait_for_file('read')}; sha256sum", keep_stdin_open=True)
    for _ in range(2):  # A repeat is not answered before the first attempt has been read.
        with pytest.raises(httpx.ReadTimeout):
            put_stdin(run, piece, "one", close=False, timeout=1)
    stack.api.put(session.file("read"))
    for key in ("one", "two", "two"):
        expect(put_stdin(run, piece, key, close=False), 200)
    assert status_and_code(put_stdin(run, piece + b"!", "three")) == (413, "too_large")
    expect(put_stdin(run, b""), 200)
    assert stdout_of(run).split()[0] == hashlib.sha256(piece * 2).hexdigest()

    run = session.start("cat; echo whole", keep_stdin_open=True)
    with socket.create_connection(("localhost", stack.port)) as client:
        head = f"PUT /api/v1/{run.path}/stdin HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n"
        client.sendall(f"{head}Authorization: Bearer {stack.api.key}\r\n\r\nhalf".encode())
        eventually(lambda: run["stdout"] == "half")
    assert "input broke off" in run.becomes("cancelled")["detail"]
    assert run["stdout"] == "half"


def test_a_followed_log_has_every_line_of_a_burst_and_no_secret(stack):
    script = f"""seq 5; {wait_for_file("go")}
        printf 'a hush-'; sleep 0.3; printf 'hush b\\n\\n\\377\\n'
        head -c 262200 /dev/zero | tr '\\0' x; echo "$TOKEN$TOKEN$TOKEN"
        seq 400000; yes same | head -n 9000
        trap 'printf "bye $TOKEN"; exit' TERM; echo waiting; while :; do sleep 0.05; done"""
    session = stack.session({"command": script}, secret_env={"TOKEN": "hush-hush"})
    eventually(lambda: stack.api.read(f"{session.path}/logs", lines=1) == {"logs": "5\n"})
    unknown = stack.api.get(f"{session.path}/logs", params={"follow": True, "service": "db"})
    assert status_and_code(unknown) == (400, "invalid_request")
    with following(session, lines=2) as lines:
        assert read_lines(lines, 2) == ["4", "5"]
        stack.api.put(session.file("go"))
        assert read_lines(lines, 3) == ["a [secret] b", "", "\ufffd"]
        assert next(lines).lstrip("x") == " [line cut]"
        assert read_lines(lines, 409001) == [*map(str, range(1, 400001)), *["same"] * 9000, "waiting"]
        session.delete()
        assert [line for line in lines if line != "Terminated"] == ["bye [secret]"]
    assert session["state"] == "stopped"
    with following(session) as lines:
        assert list(lines) == []


@pytest.mark.parametrize("secrets_per_line", [200, 200_000])
def test_a_log_past_the_size_limit_shows_no_part_of_a_secret(stack, secrets_per_line):
    script = f"""yes $TOKEN | head -n 200000 | tr -d '\\n' | fold -w {13 * secrets_per_line}
        >$WORKSPACE/written; exec sleep 100"""
    session = stack.session({"command": script}, secret_env={"TOKEN": "ABCDEFGHIJKLM"})
    stdout_of(session.start(wait_for_file("written")))

    log = stack.api.read(f"{session.path}/logs", lines=1000)["logs"]
    with following(session, lines=1000) as lines:
        session.delete()
        followed = "".join(lines)
    for text in (log, followed):
        assert "[secret]" in text
        assert not re.search("[A-M]{4}", text)


def test_a_log_past_the_size_limit_gives_its_newest_lines(stack):
    session = stack.session({"command": "seq -f %0999g 3000; exec sleep 100"})

    def numbers():
        return [int(line) for line in stack.api.read(f"{session.path}/logs", lines=3000)["logs"].split()]

    eventually(lambda: numbers()[-1:] == [3000])
    newest = numbers()
    assert 500 < len(newest) < 1100
    assert newest == list(range(newest[0], 3001))


def test_a_followed_log_resumes_at_a_cursor_and_goes_on_through_restarts_and_sleep(stack):
    script = f"""echo "begun $TOKEN"; [ -e crashed ] && exec "$@"
        "$@" & {wait_for_file("crash")}; >crashed; echo crash"""
    environment = stack.environment(
        {
            "command": ["sh", "-c", script, "-", *APP["command"]],
            "services": [{"name": "t", "command": TICKS}],
        },
        secret_env={"TOKEN": "first-secret"},
    )
    with following(environment, service="t", cursors=True, lines=1) as lines:
        cursor, number = next(lines).split()
    eventually(
        lambda: (
            int(stack.api.read(f"{environment.path}/logs", service="t", lines=1)["logs"]) > int(number) + 5
        )
    )
    with following(environment, service="t", after=cursor, lines=1) as lines:
        assert read_lines(lines, 20) == [str(int(number) + each) for each in range(1, 21)]

    with following(environment) as everything:
        lines = (line for line in everything if line.startswith(("begun", "crash")))
        assert next(lines) == "begun [secret]"
        stack.api.put(environment.file("crash"))
        assert read_lines(lines, 2) == ["crash", "begun [secret]"]
        environment.becomes("active").do("suspend")
        environment.becomes("suspended").patch(secret_env={"TOKEN": "second-secret"})
        environment.do("wake")
        assert next(lines) == "begun [secret]"
        environment.delete()
        assert list(lines) == []


def test_a_followed_log_of_an_instance_ends_with_it(stack):
    instance = stack.api.instance({"command": ["sh", "-c", 'echo up; exec "$@"', "-", *APP["command"]]})
    with following(instance) as lines:
        assert next(lines) == "up"
        instance.delete()
        assert "up" not in lines


@only_local
def test_a_reader_that_falls_far_behind_is_told_so_and_does_not_stall_the_command(stack):
    script = (
        f"echo up; {wait_for_file('go')}; yes $(printf %0999d 0) | head -n 60000; echo end; exec sleep 100"
    )
    session = stack.session({"command": script})
    with following(session) as lines:
        assert next(lines) == "up"
        stack.api.put(session.file("go"))
        eventually(lambda: stack.api.read(f"{session.path}/logs", lines=1) == {"logs": "end\n"})
        (notice,) = set(iter(lines.__next__, "end")) - {"0" * 999}
    assert notice.endswith("bytes of this log were dropped before they were read")


def test_idle_followers_hold_no_thread_or_database_connection(stack):
    session, web = stack.session({"command": "echo up; exec sleep 100"}), stack.process("web")
    before = web.num_threads(), len(stack.process("postgres").children())
    with ExitStack() as followers:
        for lines in [followers.enter_context(following(session)) for _ in range(50)]:
            assert next(lines) == "up"
            followers.callback(lines.close)
        assert web.num_threads() < before[0] + 20
        assert len(stack.process("postgres").children()) < before[1] + 10
