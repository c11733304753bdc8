"""Tests of the guest's guarantees, and of how Kimo handles a guest that a workload has replaced."""

import asyncio
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from environments.guest.channel import UnknownProcess, Unreachable
from environments.guest.client import Command
from environments.guest.program import wire
from environments.guest.program.channel import Channel
from environments.guest.program.clock import PausableClock
from environments.guest.replies import Job
from environments.kinds.sandboxes.models import Session
from environments.runs.driver import RunDriver
from environments.runs.models import Run
from environments.runs.output import MAX_STREAM_BYTES
from kimo.core.db.ids import random_label
from kimo.core.errors import InvalidTransition, TooLarge
from tests.support.needs import on_local
from tests.support.runtimes import reconcile
from tests.support.waiting import eventually, later, run_concurrently

pytestmark = on_local


@pytest.fixture
def session(api, runtime):
    return runtime.session(api)


@pytest.fixture
def guest(session):
    return Session.objects.get().guest


def start(guest, id, script, boot=None):
    command = Command(id, ["sh", "-c", script], {}, "", limit=1000)
    return asyncio.run(guest.start(boot or asyncio.run(guest.hello()), command, linger_s=5)).stdout.data


@contextmanager
def fake_guest(serve):
    """Point the session at a fake guest that has the same boot id and calls `serve` for each connection."""

    def accept():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection, suppress(ConnectionError):
                    serve(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        contact = Session.objects.get().guest_contact | {
            "host": "127.0.0.1",
            "port": listener.getsockname()[1],
        }
        Session.objects.update(guest_contact=contact)
        yield
        listener.shutdown(socket.SHUT_RDWR)


def answering(token, head, data=b""):
    def serve(connection):
        channel = Channel(connection)
        channel.authenticate(token)
        request = channel.receive()[0]
        channel.send(head(request) if callable(head) else head, data)

    return serve


def test_a_command_starts_at_most_once(guest):
    assert run_concurrently(*[lambda: start(guest, "a", "echo x >>count; cat count")] * 8) == [b"x\n"] * 8
    for id in ("a", "b"):
        asyncio.run(guest.discard(id))
        with pytest.raises(UnknownProcess):
            start(guest, id, "echo late >>count")
    with pytest.raises(UnknownProcess):
        start(guest, "c", "echo meant for another guest >>count", boot="other")
    assert start(guest, "d", "cat count") == b"x\n"


def test_a_stale_run_driver_cannot_overwrite_newer_output(session):
    run = session.start("for x in a b c; do until [ -e $x ]; do sleep 0.02; done; printf $x; done")
    stale_driver = RunDriver.load(run.id, "test")
    session.start("touch a")
    stale_result = asyncio.run(stale_driver.poll_guest(10, 0))
    session.start("touch b")
    eventually(lambda: reconcile(run) or run["stdout"] == "ab")
    stale_driver.record_result(stale_result)
    assert run["stdout"] == "ab"


def test_a_late_freeze_does_not_undo_a_resume(guest):
    asyncio.run(guest.freeze(1, frozen=True))
    with pytest.raises(Unreachable, match="frozen"):
        start(guest, "a", "true")
    asyncio.run(guest.freeze(2, frozen=False)), asyncio.run(guest.freeze(1, frozen=True))
    assert start(guest, "b", "echo awake") == b"awake\n"


def test_a_repeated_write_that_stdin_refused_is_not_reported_as_written(guest):
    command = Command("deaf", ["sh", "-c", "exec <&-; echo closed; sleep 60"], {}, "", limit=1000)
    asyncio.run(guest.start(asyncio.run(guest.hello()), command, None, linger_s=0))
    eventually(lambda: asyncio.run(guest.read("deaf", [0, 0], 1, 0)).stdout.data)

    with pytest.raises(InvalidTransition, match="closed its input"):
        asyncio.run(guest.write("deaf", b"data", "key", wait_s=0))
    with pytest.raises(InvalidTransition, match="closed its input"):  # A repeat ends with an empty write.
        asyncio.run(guest.write("deaf", b"", wait_s=0))


def test_abandoned_waits_for_a_blocked_write_leave_no_thread_in_the_guest(guest):
    command = Command("slow", ["sh", "-c", "sleep 60"], {}, "", limit=1000)
    asyncio.run(guest.start(asyncio.run(guest.hello()), command, None, linger_s=0))

    def abandon_write(data):
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(guest.write("slow", data, wait_s=0), 0.2))

    def count_threads():
        return int(start(guest, random_label(8), "ls /proc/$PPID/task | wc -l"))

    abandon_write(bytes(2**20))
    before = count_threads()
    for _ in range(10):
        abandon_write(b"")
    eventually(lambda: count_threads() <= before)


def start_job(guest, script, timeout_s=None):
    command = Command("job", ["sh", "-c", script], {}, "", 2**18, timeout_s)
    return guest.start_job(command, Job({}, "", ""), has_input=False)


def test_a_job_blocks_on_a_slow_reader_but_not_on_a_disconnected_reader(guest):
    async def listen():
        updates, received = (
            start_job(guest, "head -c 50000000 /dev/zero; touch half; yes | head -c 50000000; touch all"),
            0,
        )
        await anext(updates)
        await asyncio.sleep(1)
        assert await guest.walk("", 1) == []
        while received < 50_000_000:
            piece = (await anext(updates)).stdout
            assert piece.offset == received
            received += len(piece.data)
        await updates.aclose()

    asyncio.run(listen())
    eventually(lambda: start(guest, random_label(8), "ls") == b"all\nhalf\n")


def test_a_pause_uses_up_none_of_a_timeout(guest, monkeypatch):
    now, clock = 100, PausableClock()
    monkeypatch.setattr("environments.guest.program.clock.time", SimpleNamespace(monotonic=lambda: now))
    clock.set_stopped(True)
    now = 500
    clock.set_stopped(True)
    assert clock.now() == 100
    clock.set_stopped(False)
    now = 507
    assert clock.now() == 107

    async def pause_past_timeout():
        await anext(updates := start_job(guest, "until [ -e go ]; do sleep 0.05; done", timeout_s=3))
        await guest.freeze(1, frozen=True)
        await asyncio.sleep(3)
        await guest.make_folder("go")
        await guest.freeze(2, frozen=False)
        return [progress.ending async for progress in updates][-1]

    assert asyncio.run(pause_past_timeout()).exit_code == 0


def test_a_list_that_never_ends_is_cut_off(guest):
    def serve(connection):
        channel = Channel(connection)
        channel.authenticate(guest.token)
        while True:
            channel.send({"changes": [{"kind": "write", "path": "x" * 10_000}] * 100})

    with fake_guest(serve), pytest.raises(TooLarge):
        asyncio.run(Session.objects.get().guest.changes("any"))


def test_the_guest_accepts_only_its_own_pods_token(api, runtime, guest):
    other = Session.objects.get(pk=runtime.session(api).id).guest
    with pytest.raises(Unreachable, match="something else is at its address"):
        asyncio.run(replace(guest, token=other.token).hello())
    with socket.create_connection((guest.host, guest.port), timeout=10) as connection:
        connection.sendall(wire.GREETING + bytes(wire.NONCE_BYTES))
        guest_proof = connection.recv(wire.PROOF_BYTES + wire.NONCE_BYTES, socket.MSG_WAITALL)[
            : wire.PROOF_BYTES
        ]
        connection.sendall(guest_proof + wire.encode_frame({"call": "hello"}))
        with suppress(ConnectionResetError):
            assert connection.recv(1) == b""


def test_an_impostor_at_the_guests_address_receives_only_the_greeting(session):
    received = []

    def serve(connection):
        connection.sendall(bytes(wire.PROOF_BYTES + wire.NONCE_BYTES))
        while data := connection.recv(2**16):
            received.append(data)

    with fake_guest(serve):
        session.start("echo secret")
        assert len(b"".join(eventually(lambda: received))) == len(wire.GREETING) + wire.NONCE_BYTES


NO_OUTPUT = {"spans": [[0, 0], [0, 0]], "truncated": False, "ending": None}


@pytest.mark.parametrize(
    ("head", "state", "reason"),
    [
        (NO_OUTPUT, "timed_out", "timeout"),
        ({**NO_OUTPUT, "spans": [[9, 0], [0, 0]]}, "failed", "guest_panic"),
        ({**NO_OUTPUT, "ending": {"cause": "", "exit_code": 2**40}}, "failed", "guest_panic"),
        (
            {**NO_OUTPUT, "ending": {"cause": "start_error", "message": "\0\x1b" * 9999}},
            "failed",
            "start_error",
        ),
        ({"error": "\ud800", "message": "\ud800"}, "failed", "guest_panic"),
        ([], "failed", "guest_panic"),
    ],
)
def test_a_run_ends_despite_invalid_guest_replies(session, guest, head, state, reason):
    with fake_guest(answering(guest.token, head)):
        run = session.start("true", timeout_ms=1000)
        with later(200):
            reconcile(run)
    assert (run["state"], run["reason"], len(run["detail"]) < 400) == (state, reason, True)


def test_trickling_output_does_not_delay_the_timeout(session, guest):
    def trickle(request):
        return {**NO_OUTPUT, "spans": [[request.get("offsets", [0])[0], 1], [0, 0]]}

    with fake_guest(answering(guest.token, trickle, b"x")):
        run = session.start("true", timeout_ms=1000)
        with later(40):
            reconcile(run)
    assert run["state"] == "timed_out"


def test_a_run_whose_output_cannot_be_stored_fails_with_storage_error(session, settings, tmp_path):
    (tmp_path / "file").touch()
    broken = {**settings.STORAGES["default"], "OPTIONS": {"location": tmp_path / "file"}}
    settings.STORAGES = settings.STORAGES | {"default": broken}
    run = session.start("head -c 1000000 /dev/zero")
    eventually(lambda: reconcile(run) or Run.objects.get().unheard_since)
    with later(200):
        reconcile(run)
    assert (run["state"], run["reason"]) == ("failed", "storage_error")


def test_kimo_caps_output_even_if_the_guest_does_not(session, guest):
    def endless(request):
        return {**NO_OUTPUT, "spans": [[request.get("offsets", [0])[0], 2**21], [0, 0]]}

    with fake_guest(answering(guest.token, endless, bytes(2**21))):
        run = session.start("true")
        for _ in range(4):
            reconcile(run)
    assert run["stdout_bytes"] == MAX_STREAM_BYTES
