"""Rounds of load and faults. Each ends with the invariants, and a breach does not stop the next."""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import psycopg

from environments.runtime.workloads import RuntimeUnavailable
from kimo.core.db.ids import random_label
from tests.faults import forgeries
from tests.faults.faults import Faults
from tests.faults.invariants import Invariants
from tests.faults.load import Load, NotNow
from tests.faults.witness import Witness
from tests.support.receiver import Receiver
from tests.support.waiting import eventually

ROUND = 20
WARM_UP_S = 4
# Faults begin once these have succeeded, so that there is something to break.
ONE_OF_EACH_KIND = {"wake", "play", "run_in_session"}
# So long after the deadline, a breach is no longer put down to slowness.
STUCK_AFTER_S = 60


class Pace(NamedTuple):
    """In seconds. Pauses and gaps are random, up to these."""

    tenants_pause: float
    faults_gap: float
    outage: float
    settle: float


FULL = Pace(tenants_pause=0.9, faults_gap=3.5, outage=30, settle=30)
# It shares its processors with the other tests.
SHORT = Pace(tenants_pause=2, faults_gap=2, outage=6, settle=90)


class FaultRun:
    def __init__(self, fleet, ground, seed, pace):
        self.fleet, self.ground, self.seed, self.pace = fleet, ground, seed, pace
        self.faults, self.story, self.breaches = Faults(fleet, ground, pace.outage), [f"Seed {seed}"], []
        self.log_offset, self._received, self._stuck = fleet.log.stat().st_size, [], set()

    def play(self, count):
        plan = self.faults.plan(self.seed, count)
        with ExitStack() as running:
            # A node dies with the thread that started it, so these last until the ground is closed.
            self.threads = running.enter_context(ThreadPoolExecutor(ROUND))
            running.enter_context(closing(self.ground))
            self.witness, self.receiver = running.enter_context(Witness()), running.enter_context(Receiver())
            self._move_in()
            for first in range(0, len(plan), ROUND):
                self._strike(plan[first : first + ROUND], first)
                self._settle("the last fault")
                self._note(self.load.try_everything())
                if first + ROUND >= len(plan):
                    self._note(forgeries.unnoticed(self))
                    self.load.close_pools()
                state = self._settle("deleting everything", self._clear)
                self.ground.tidy()
            self._sum_up(state, plan)

    def received(self):
        """The ids of the events that have arrived."""
        for request in self.receiver.requests[len(self._received) :]:
            self._received.append(request.event["id"])
        return set(self._received)

    def _move_in(self):
        self.organization = self.fleet.api.create("organizations", name=f"Faults {random_label(6)}")["id"]
        api = self.fleet.api.with_new_key(organization=self.organization)
        api.create("webhooks", url=self.receiver.url, events=["*"])
        self.load = Load(self.fleet, api, self.witness, self.pace.tenants_pause)
        self.load.open_pools()

    def _strike(self, faults, first):
        with self.load.at_work(f"{self.seed}/{first}"):
            time.sleep(WARM_UP_S)
            eventually(lambda: self.load.has_done(ONE_OF_EACH_KIND), 2 * self.pace.settle)
            under_way = []
            for number, (name, chance) in enumerate(faults, first + 1):
                time.sleep(chance.uniform(0.5, self.pace.faults_gap))
                under_way.append(self.threads.submit(self._strike_one, number, name, chance))
            for fault in under_way:
                fault.result()
            self.calm_since = time.monotonic()

    def _strike_one(self, number, name, chance):
        line = self._tell(f"Fault {number}: {name}")
        if how := self.faults.strike(name, chance):
            self.story[line] += f" ({how})"

    def _clear(self):
        self.load.delete_everything()
        left = [each for kind in ("volumes", "snapshots") for each in self.load.api.all(kind, limit=50)]
        return [f"{each['id']} is not deleted" for each in left if each["state"] not in ("deleted", "error")]

    def _settle(self, after, step=None):
        """Returns the state that it came to."""
        since, late, last = time.monotonic() if step else self.calm_since, [], ["nothing"]
        while True:
            waited = time.monotonic() - since
            state, unsettled = self._look(step, is_thorough=waited > self.pace.settle)
            if not unsettled or waited > self.pace.settle + STUCK_AFTER_S:
                break
            late, last = late or (unsettled if waited > self.pace.settle else []), unsettled
            time.sleep(1)
        outcome = "Not settled" if unsettled else "Settled"
        self._tell(f"{outcome} {waited:.0f} s after {after} (load {os.getloadavg()[0]:.0f}). Last: {last[0]}")
        self._note(f"Late: {each}" for each in late if each not in unsettled)
        self._note(f"Stuck: {each}" for each in unsettled)
        self._stuck.update(unsettled)
        assert state, unsettled
        self._note(breach for check in state.lasting() for breach in check())
        return state

    def _look(self, step, *, is_thorough):
        with suppress(psycopg.OperationalError, RuntimeUnavailable, NotNow):
            unsettled = [each for each in step() if each not in self._stuck] if step else []
            state = Invariants(self)
            for check in state.settling():
                if is_thorough or not unsettled:
                    unsettled += [each for each in check() if each not in self._stuck]
            return state, unsettled or ([] if self.fleet.is_whole() else ["A process is not back"])
        return None, ["Kimo, its database or its runtime does not answer"]

    def _note(self, breaches):
        for breach in breaches:
            if breach not in self.breaches:
                self.breaches.append(breach)
                self._tell(f"BREACH {breach}")

    def _sum_up(self, state, plan):
        """A check of charges proves nothing where there are none."""
        seconds = Counter()
        for charge in state.charges():
            seconds[charge.meter] += (charge.ended_at - charge.started_at).total_seconds()
        compute = (f"tier1.{kind}_s" for kind in ("environment", "instance", "session"))
        self._note(f"No {meter} was charged" for meter in compute if not seconds[meter])
        if len(plan) > ROUND:
            self._note(f"The load has never managed to {deed}" for deed in self.load.untried())
        self._tell(f"{len(plan)} faults: {dict(Counter(name for name, _ in plan))}")
        self._tell(f"Made: {dict(Counter(state.by_id[each][0] for each in state.run_subjects))}")
        self._tell(f"{len(self.load.writes)} writes were acknowledged")
        self._tell(f"Done: {dict(self.load.done)}")
        self._tell(f"Charged: { {meter: round(sum_s) for meter, sum_s in seconds.items()} }")
        self._tell(f"{len(state.changes)} changes, and {len(self.received())} events delivered")
        failures = (each for each in state.changes if each.target.lower() in ("failed", "error"))
        for (kind, reason), count in sorted(
            Counter((each.kind, each.reason[:70]) for each in failures).items()
        ):
            self._tell(f"Failed {count} times: {kind}, {reason}")

    def _tell(self, news):
        self.story.append(line := f"{time.strftime('%X', time.gmtime())} {news}")
        print(line, flush=True)
        return self.story.index(line)
