import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from environments.controller import guests
from environments.runtime.pod import Pod
from environments.runtime.spec import Owner, PodRef


def test_unresponsive_guests_share_two_threads_and_do_not_block_healthy_guests(monkeypatch):
    clock, asked, timed_out = [0], threading.Semaphore(0), threading.Event()
    silent = {"a", "b", "c"}

    def start(uid):
        return guests.start(Pod(ref=PodRef(Owner("", uid, "")), uid=uid, created_at=datetime.now(UTC)))

    def execute(pod, standalone):
        if pod.uid not in silent:
            return {"boot": pod.uid}
        clock[0] += 2
        asked.release(), timed_out.wait(30)
        raise guests.GuestNotReady(guests.NO_ANSWER)

    monkeypatch.setattr(guests, "circuit_breaker", guests.CircuitBreaker(threads=2))
    monkeypatch.setattr(guests, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(guests, "_execute", execute)
    timed_out.set()
    for uid in "abc":
        with pytest.raises(guests.GuestNotReady):
            start(uid)
        asked.acquire()
    timed_out.clear()

    with ThreadPoolExecutor(2) as threads:
        for uid in "ab":
            threads.submit(start, uid), asked.acquire()
        for uid in "abc":
            with pytest.raises(guests.CircuitOpen):
                start(uid)
        assert start("healthy") == {"boot": "healthy"}
        timed_out.set()
    silent.remove("c")
    assert start("c") == {"boot": "c"}
