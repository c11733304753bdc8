"""A real meter and real books, with a network, clocks and crashes of Hypothesis's choosing."""

import os
import tempfile
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from billing import meters
from billing.models import Usage
from environments.kinds.sandboxes.models import Reason, Session
from environments.meter.clock import MAX_DRIFT
from environments.meter.meter import Meter
from environments.meter.wal import WriteAheadLog
from environments.meter.wire import Receipt
from environments.nodes import metering
from environments.runtime.pod import RunningCommand
from tests.billing.conftest import BY, POD, SESSION
from tests.support.runtimes import row_of

LOOK_S, INTERVAL_S = 0.5, 2
ACTS = (
    *("start", "ready", "ready", "pause", "resume", "delete", "die", "notice"),
    *("deliver", "lose_report", "lose_answer", "delay", "repeat", "crash", "reboot", "outage", "close"),
)
steps = st.lists(
    st.tuples(st.sampled_from(ACTS), st.integers(0, 99), st.floats(0, 0.49)), min_size=12, max_size=30
)


class Lost(Exception):
    pass


class Life:
    """A session, and the truth about it."""

    def __init__(self, session):
        self.session, self.state, self.is_alive = session, "provisioning", True
        self.true = {SESSION: [], meters.PAUSED: []}

    def pass_time(self, start, end):
        if self.is_alive and (meter := {"running": SESSION, "paused": meters.PAUSED}.get(self.state)):
            spans = self.true[meter]
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))

    def charged(self, meter):
        return Usage.objects.filter(subject=self.session.id, meter=meter).values_list(
            "started_at", "ended_at"
        )


class World:
    def __init__(self, books, staff, template, folder, skew_s, rate):
        self.books, self.staff, self.template, self.clock = books, staff, template, books.clock
        self.log, self.node_time, self.rate, self.boot = WriteAheadLog(Path(folder, "log")), skew_s, rate, 0
        self.lives, self.sent = [], []
        self.restart(), self.deliver(0)

    def wait(self, seconds):
        start = self.clock.now
        self.clock.wait(seconds)
        self.node_time += (self.clock.now - start).total_seconds() * self.rate
        for life in self.lives:
            life.pass_time(start, self.clock.now)

    def look(self, after_s=LOOK_S):
        self.wait(after_s)
        self.meter.poll(
            lambda: {
                RunningCommand(each.session.id, each.session.id, 1) for each in self.lives if each.is_alive
            }
        )

    def step(self, act, choice, part_s):
        self.wait(part_s), getattr(self, act)(choice)
        self.look(LOOK_S - part_s), self.meter.write_log(), self.look(), self.meter.write_log()

    def pick(self, choice, *states, becomes=None):
        found = [each for each in self.lives if each.state in states]
        for life in [found[choice % len(found)]] if found else []:
            life.state = becomes or life.state
            yield life

    def start(self, _):
        self.lives.append(Life(self.books.api.session(template=self.template)))

    def ready(self, choice):
        for life in self.pick(choice, "provisioning", becomes="running"):
            row_of(life.session).transition_to(Session.mark_running, pod=POD, guest=None, **BY)

    def pause(self, choice):
        for life in self.pick(choice, "running", becomes="paused"):
            self.books.turn(life.session, Session.pause)

    def resume(self, choice):
        for life in self.pick(choice, "paused", becomes="running"):
            self.books.turn(life.session, Session.resume)

    def delete(self, choice):
        """Its pod lingers."""
        for life in self.pick(choice, "running", "paused", becomes="ended"):
            self.books.end(life.session)

    def die(self, choice):
        """Kimo does not hear of it."""
        for life in self.pick(choice, "running", "paused", "ended"):
            life.is_alive = False

    def notice(self, _):
        for life in self.lives:
            if not life.is_alive and life.state != "ended":
                life.state = "ended"
                self.books.end(life.session, Reason.HOST_FAILURE)

    def deliver(self, choice, *, arrives=True, is_answered=True, is_kept=True):
        def send(report):
            self.sent += [report] * is_kept
            self.wait(choice / 2000)
            if arrives:
                metering.record_report(report)
            now = self.clock.now.timestamp()
            self.wait(choice % 10 / 200)
            if not (arrives and is_answered):
                raise Lost
            return Receipt(now, now)

        with suppress(Lost):
            self.meter.deliver(send)

    def lose_report(self, choice):
        self.deliver(choice, arrives=False, is_kept=False)

    def lose_answer(self, choice):
        self.deliver(choice, is_answered=False)

    def delay(self, choice):
        self.deliver(choice, arrives=False)

    def repeat(self, choice):
        metering.record_report(self.sent[choice % len(self.sent)])

    def outage(self, choice):
        for _ in range(choice * 3):
            self.look()
        self.meter.write_log()

    def crash(self, choice):
        """In the middle of a write."""
        whole = self.log.path.stat().st_size
        self.look(0), self.log.append(b"[]" * 100)
        os.truncate(self.log.path, whole + 2 * choice)
        self.restart()

    def reboot(self, choice):
        for life in self.lives:
            life.is_alive = False
        self.boot, self.node_time = self.boot + 1, choice * 1000.0
        self.crash(choice), self.deliver(choice)

    def restart(self):
        self.meter = Meter("node-1", self.log, str(self.boot), lambda: self.node_time)

    def close(self, _):
        self.staff.post(f"invoices/{self.staff.all('invoices', state='draft')[0]['id']}:finalize")

    def check(self, *, everything_has_arrived):
        for life, meter in product(self.lives, (SESSION, meters.PAUSED)):
            charged = sorted(life.charged(meter))
            assert all(one[1] <= other[0] for one, other in pairwise(charged))
            assert all(any(start <= a and b <= end for start, end in life.true[meter]) for a, b in charged)
            for start, end in life.true[meter] if everything_has_arrived else []:
                seconds = sum((b - a).total_seconds() for a, b in charged if start <= a < end)
                assert (end - start).total_seconds() - seconds <= INTERVAL_S


@pytest.mark.slow
def test_no_instant_is_charged_that_did_not_run_and_in_the_end_all_that_did(books, staff, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    template, charged = books.api.template()["name"], []

    @settings(
        max_examples=int(os.environ.get("KIMO_TEST_EXAMPLES", 25)),
        deadline=None,
        suppress_health_check=list(HealthCheck),
        database=None,
    )
    @given(steps, st.floats(-1e7, 1e9), st.floats(1 - 0.9 * MAX_DRIFT, 1 + 0.9 * MAX_DRIFT))
    def check(steps, skew_s, rate):
        with tempfile.TemporaryDirectory() as folder:
            world = World(books, staff, template, folder, skew_s, rate)
            for step in [("start", 0, 0.1), ("ready", 0, 0.2), *steps]:
                world.step(*step)
            world.check(everything_has_arrived=False)  # No charge is ever taken back here, so once will do.
            world.deliver(0), world.deliver(0), books.keep()
            world.check(everything_has_arrived=True)
            charged.append(len(world.lives[0].charged(SESSION)))

    check()
    assert any(charged)
