"""Tests of starting a guest in a pod that is too slow for Kimo's timeouts."""

import time

import pytest

from environments.controller import guests
from environments.runtime import current
from environments.runtime.workloads import RuntimeUnavailable
from tests.support.runtimes import reconcile
from tests.support.waiting import eventually


@pytest.fixture
def waiting_session(api, runtime, monkeypatch):
    """Return a session whose pod is ready, and in which no guest has been started."""

    def not_yet(pod):
        raise guests.GuestNotReady("Held back")

    runtime.session(api)  # This installs the guest's bundle.
    session = api.session()
    with monkeypatch.context() as patch:
        patch.setattr(guests, "start", not_yet)
        runtime.reconcile_until(session, lambda: session["state_detail"] == "Held back")
    return session


def test_no_exec_follows_one_that_timed_out_and_its_guest_is_found_when_it_is_up(
    waiting_session, monkeypatch
):
    workloads, pending = current.workloads(), []
    execute = workloads.execute

    def time_out(*arguments):
        pending.append(arguments)
        time.sleep(0.1)
        raise RuntimeUnavailable("The exec ended without a result.")

    monkeypatch.setattr(workloads, "execute", time_out)
    monkeypatch.setattr("environments.controller.guest_starts.BACKOFF_FACTOR", 6000)
    for _ in range(5):
        reconcile(waiting_session)
    assert (len(pending), waiting_session["state_detail"]) == (1, "The guest is starting")

    assert execute(*pending[0]).succeeded
    eventually(lambda: reconcile(waiting_session) or waiting_session["state"] == "running")
    assert len(pending) == 1


def test_an_exec_that_was_lost_is_made_again(waiting_session, runtime, monkeypatch):
    def lose(*_):
        raise RuntimeUnavailable("Kubernetes cannot be reached.")

    with monkeypatch.context() as patch:
        patch.setattr(current.workloads(), "execute", lose)
        reconcile(waiting_session)
    assert waiting_session["state"] == "provisioning"
    runtime.settle(waiting_session, "running")


def test_a_late_reconcile_finds_the_guest_that_another_has_just_started(
    waiting_session, runtime, monkeypatch
):
    pod = runtime.pod(waiting_session)
    contact = guests.start(pod)
    monkeypatch.setattr(current.workloads(), "execute", lambda *_: pytest.fail("It was started again"))
    assert guests.start(pod) == contact
