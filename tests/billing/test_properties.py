"""Property tests of the real meter and billing. Hypothesis chooses network faults, drift and crashes."""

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
from environments.nodes import lifecycle as nodes
from environments.runtime.pod import RunningCommand
from tests.billing.conftest import BY, POD, SESSION
from tests.support.runtimes import row_of

POLL_S, INTERVAL_S = 0.5, 2
ACTIONS = (
    *("start", "ready", "ready", "pause", "ask_pause", "freeze", "resume", "delete", "die", "notice"),
    *("deliver", "lose_report", "lose_answer", "delay", "repeat", "crash", "reboot", "outage", "close"),
)
steps = st.lists(
    st.tuples(st.sampled_from(ACTIONS), st.integers(0, 99), st.floats(0, 0.49)), min_size=12, max_size=30
)


class MessageLost(Exception):
    pass


class SessionModel:
    """A session, and the spans of time in which it really ran or was paused."""

    def __init__(self, session):
        self.session, self.state, self.is_alive = session, "provisioning", True
        self.true_spans = {SESSION: [], meters.PAUSED: []}

    def pass_time(self, start, end):
        by_state = {"running": SESSION, "pausing": SESSION, "paused": meters.PAUSED}
        if self.is_alive and (meter := by_state.get(self.state)):
            spans = self.true_spans[meter]
            spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, end))

    def charged(self, meter):
        return Usage.objects.filter(subject=self.session.id, meter=meter).values_list(
            "started_at", "ended_at"
        )


class Simulation:
    def __init__(self, billing, staff, template, folder, skew_s, rate):
        self.billing, self.staff, self.template, self.clock = billing, staff, template, billing.clock
        self.log, self.node_time, self.rate, self.boot = WriteAheadLog(Path(folder, "log")), skew_s, rate, 0
        self.models, self.sent = [], []
        self.restart(), self.deliver(0)

    def wait(self, seconds):
        start = self.clock.now
        self.clock.wait(seconds)
        self.node_time += (self.clock.now - start).total_seconds() * self.rate
        for model in self.models:
            model.pass_time(start, self.clock.now)

    def poll(self, after_s=POLL_S):
        self.wait(after_s)
        self.meter.poll(
            lambda: {
                RunningCommand(each.session.id, each.session.id, 1) for each in self.models if each.is_alive
            }
        )

    def step(self, action, choice, part_s):
        self.wait(part_s), getattr(self, action)(choice)
        self.poll(POLL_S - part_s), self.meter.write_log(), self.poll(), self.meter.write_log()

    def pick(self, choice, *states, becomes=None):
        found = [each for each in self.models if each.state in states]
        for model in [found[choice % len(found)]] if found else []:
            model.state = becomes or model.state
            yield model

    def start(self, _):
        self.models.append(SessionModel(self.billing.api.session(template=self.template)))

    def ready(self, choice):
        for model in self.pick(choice, "provisioning", becomes="running"):
            row_of(model.session).transition_to(Session.mark_running, pod=POD, guest=None, **BY)

    def pause(self, choice):
        for model in self.pick(choice, "running", becomes="paused"):
            self.billing.transition(model.session, Session.pause)

    def ask_pause(self, choice):
        """Pause a session whose pod keeps its CPU for now."""
        for model in self.pick(choice, "running", becomes="pausing"):
            self.billing.transition(model.session, Session.pause, is_applied=False)

    def freeze(self, choice):
        for model in self.pick(choice, "pausing", becomes="paused"):
            row_of(model.session).update_if_current(freeze_problem="")

    def resume(self, choice):
        for model in self.pick(choice, "pausing", "paused", becomes="running"):
            self.billing.transition(model.session, Session.resume)

    def delete(self, choice):
        """End a session, and leave its pod running."""
        for model in self.pick(choice, "running", "pausing", "paused", becomes="ended"):
            self.billing.end(model.session)

    def die(self, choice):
        """Kill a session's pod without telling Kimo."""
        for model in self.pick(choice, "running", "pausing", "paused", "ended"):
            model.is_alive = False

    def notice(self, _):
        for model in self.models:
            if not model.is_alive and model.state != "ended":
                model.state = "ended"
                self.billing.end(model.session, Reason.HOST_FAILURE)

    def deliver(self, choice, *, arrives=True, is_answered=True, is_kept=True):
        def send(report):
            self.sent += [report] * is_kept
            self.wait(choice / 2000)
            if arrives:
                nodes.record_meter_report(report)
            now = self.clock.now.timestamp()
            self.wait(choice % 10 / 200)
            if not (arrives and is_answered):
                raise MessageLost
            return Receipt(now, now)

        with suppress(MessageLost):
            self.meter.deliver(send)

    def lose_report(self, choice):
        self.deliver(choice, arrives=False, is_kept=False)

    def lose_answer(self, choice):
        self.deliver(choice, is_answered=False)

    def delay(self, choice):
        self.deliver(choice, arrives=False)

    def repeat(self, choice):
        nodes.record_meter_report(self.sent[choice % len(self.sent)])

    def outage(self, choice):
        for _ in range(choice * 3):
            self.poll()
        self.meter.write_log()

    def crash(self, choice):
        """Crash the meter in the middle of a write to its log, and restart it."""
        intact_size = self.log.path.stat().st_size
        self.poll(0), self.log.append(b"[]" * 100)
        os.truncate(self.log.path, intact_size + 2 * choice)
        self.restart()

    def reboot(self, choice):
        for model in self.models:
            model.is_alive = False
        self.boot, self.node_time = self.boot + 1, choice * 1000.0
        self.crash(choice), self.deliver(choice)

    def restart(self):
        self.meter = Meter("node-1", self.log, str(self.boot), lambda: self.node_time)

    def close(self, _):
        self.staff.post(f"invoices/{self.staff.all('invoices', state='draft')[0]['id']}:finalize")

    def check(self, *, everything_has_arrived):
        for model, meter in product(self.models, (SESSION, meters.PAUSED)):
            charged = sorted(model.charged(meter))
            assert all(one[1] <= other[0] for one, other in pairwise(charged))
            assert all(
                any(start <= a and b <= end for start, end in model.true_spans[meter]) for a, b in charged
            )
            for start, end in model.true_spans[meter] if everything_has_arrived else []:
                seconds = sum((b - a).total_seconds() for a, b in charged if start <= a < end)
                assert (end - start).total_seconds() - seconds <= INTERVAL_S


@pytest.mark.slow
def test_charge_never_exceeds_time_run_and_eventually_covers_it(billing, staff, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    template, charged = billing.api.template()["name"], []

    @settings(
        max_examples=int(os.environ.get("KIMO_TEST_EXAMPLES", 25)),
        deadline=None,
        suppress_health_check=list(HealthCheck),
        database=None,
    )
    @given(steps, st.floats(-1e7, 1e9), st.floats(1 - 0.9 * MAX_DRIFT, 1 + 0.9 * MAX_DRIFT))
    def check(steps, skew_s, rate):
        with tempfile.TemporaryDirectory() as folder:
            simulation = Simulation(billing, staff, template, folder, skew_s, rate)
            for step in [("start", 0, 0.1), ("ready", 0, 0.2), *steps]:
                simulation.step(*step)
            simulation.check(everything_has_arrived=False)  # No charge is reversed, so one check is enough.
            simulation.deliver(0), simulation.deliver(0), billing.settle()
            simulation.check(everything_has_arrived=True)
            charged.append(len(simulation.models[0].charged(SESSION)))

    check()
    assert any(charged)
