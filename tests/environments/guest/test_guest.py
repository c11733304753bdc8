"""The guest's own promises, and what Kimo makes of one that a workload has replaced."""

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
from kimo.core.errors import TooLarge
from tests.support.needs import on_local
from tests.support.runtimes import reconcile
from tests.support.waiting import at_once, eventually, later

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
def replaced(serve):
    """The session's guest is now a server of the test's, with the same boot."""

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
        link = Channel(connection)
        link.authenticate(token)
        request = link.receive()[0]
        link.send(head(request) if callable(head) else head, data)

    return serve


def test_a_command_starts_at_most_once(guest):
    assert at_once(*[lambda: start(guest, "a", "echo x >>count; cat count")] * 8) == [b"x\n"] * 8
    for id in ("a", "b"):
        asyncio.run(guest.discard(id))
        with pytest.raises(UnknownProcess):
            start(guest, id, "echo late >>count")
    with pytest.raises(UnknownProcess):
        start(guest, "c", "echo meant for another guest >>count", boot="other")
    assert start(guest, "d", "cat count") == b"x\n"


def test_an_attendant_that_is_behind_cannot_undo_what_another_has_stored(session):
    run = session.start("for x in a b c; do until [ -e $x ]; do sleep 0.02; done; printf $x; done")
    behind = RunDriver.load(run.id, "test")
    session.start("touch a")
    old_news = asyncio.run(behind.poll_guest(10, 0))
    session.start("touch b")
    eventually(lambda: reconcile(run) or run["stdout"] == "ab")
    behind.record_result(old_news)
    assert run["stdout"] == "ab"


def test_a_late_freeze_does_not_undo_a_resume(guest):
    asyncio.run(guest.freeze(1, frozen=True))
    with pytest.raises(Unreachable, match="frozen"):
        start(guest, "a", "true")
    asyncio.run(guest.freeze(2, frozen=False)), asyncio.run(guest.freeze(1, frozen=True))
    assert start(guest, "b", "echo awake") == b"awake\n"


def job(guest, script, timeout_s=None):
    command = Command("job", ["sh", "-c", script], {}, "", 2**18, timeout_s)
    return guest.start_job(command, Job({}, "", ""), has_input=False)


def test_a_job_waits_for_a_listener_who_is_slow_and_not_for_one_who_has_left(guest):
    async def listen():
        news, heard = (
            job(guest, "head -c 50000000 /dev/zero; touch half; yes | head -c 50000000; touch all"),
            0,
        )
        await anext(news)
        await asyncio.sleep(1)
        assert await guest.walk("", 1) == []
        while heard < 50_000_000:
            piece = (await anext(news)).stdout
            assert piece.offset == heard
            heard += len(piece.data)
        await news.aclose()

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

    async def outlast():
        await anext(news := job(guest, "until [ -e go ]; do sleep 0.05; done", timeout_s=3))
        await guest.freeze(1, frozen=True)
        await asyncio.sleep(3)
        await guest.make_folder("go")
        await guest.freeze(2, frozen=False)
        return [progress.ending async for progress in news][-1]

    assert asyncio.run(outlast()).exit_code == 0


def test_a_list_that_never_ends_is_cut_off(guest):
    def serve(connection):
        link = Channel(connection)
        link.authenticate(guest.token)
        while True:
            link.send({"changes": [{"kind": "write", "path": "x" * 10_000}] * 100})

    with replaced(serve), pytest.raises(TooLarge):
        asyncio.run(Session.objects.get().guest.changes("any"))


def test_it_answers_only_to_its_own_pods_token(api, runtime, guest):
    other = Session.objects.get(pk=runtime.session(api).id).guest
    with pytest.raises(Unreachable, match="something else is at its address"):
        asyncio.run(replace(guest, token=other.token).hello())
    with socket.create_connection((guest.host, guest.port), timeout=10) as connection:
        connection.sendall(wire.GREETING + bytes(wire.NONCE_BYTES))
        its_proof = connection.recv(wire.PROOF_BYTES + wire.NONCE_BYTES, socket.MSG_WAITALL)[
            : wire.PROOF_BYTES
        ]
        connection.sendall(its_proof + wire.encode_frame({"call": "hello"}))
        with suppress(ConnectionResetError):
            assert connection.recv(1) == b""


def test_a_stranger_at_its_address_is_told_nothing(session):
    heard = []

    def serve(connection):
        connection.sendall(bytes(wire.PROOF_BYTES + wire.NONCE_BYTES))
        while data := connection.recv(2**16):
            heard.append(data)

    with replaced(serve):
        session.start("echo secret")
        assert len(b"".join(eventually(lambda: heard))) == len(wire.GREETING) + wire.NONCE_BYTES


NOTHING = {"spans": [[0, 0], [0, 0]], "truncated": False, "ending": None}


@pytest.mark.parametrize(
    ("head", "state", "reason"),
    [
        (NOTHING, "timed_out", "timeout"),
        ({**NOTHING, "spans": [[9, 0], [0, 0]]}, "failed", "guest_panic"),
        ({**NOTHING, "ending": {"cause": "", "exit_code": 2**40}}, "failed", "guest_panic"),
        (
            {**NOTHING, "ending": {"cause": "start_error", "message": "\0\x1b" * 9999}},
            "failed",
            "start_error",
        ),
        ({"error": "\ud800", "message": "\ud800"}, "failed", "guest_panic"),
        ([], "failed", "guest_panic"),
    ],
)
def test_nothing_that_a_guest_says_keeps_a_run_from_ending(session, guest, head, state, reason):
    with replaced(answering(guest.token, head)):
        run = session.start("true", timeout_ms=1000)
        with later(200):
            reconcile(run)
    assert (run["state"], run["reason"], len(run["detail"]) < 400) == (state, reason, True)


def test_a_trickle_does_not_put_off_the_timeout(session, guest):
    def trickle(request):
        return {**NOTHING, "spans": [[request.get("offsets", [0])[0], 1], [0, 0]]}

    with replaced(answering(guest.token, trickle, b"x")):
        run = session.start("true", timeout_ms=1000)
        with later(40):
            reconcile(run)
    assert run["state"] == "timed_out"


def test_a_run_whose_output_cannot_be_stored_says_so(session, settings, tmp_path):
    (tmp_path / "file").touch()
    broken = {**settings.STORAGES["default"], "OPTIONS": {"location": tmp_path / "file"}}
    settings.STORAGES = settings.STORAGES | {"default": broken}
    run = session.start("head -c 1000000 /dev/zero")
    eventually(lambda: reconcile(run) or Run.objects.get().unheard_since)
    with later(200):
        reconcile(run)
    assert (run["state"], run["reason"]) == ("failed", "storage_error")


def test_kimo_keeps_to_the_cap_if_the_guest_does_not(session, guest):
    def endless(request):
        return {**NOTHING, "spans": [[request.get("offsets", [0])[0], 2**21], [0, 0]]}

    with replaced(answering(guest.token, endless, bytes(2**21))):
        run = session.start("true")
        for _ in range(4):
            reconcile(run)
    assert run["stdout_bytes"] == MAX_STREAM_BYTES
