"""Runs rounds of load and faults. Each ends by checking the invariants, and a violation stops nothing."""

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
from tests.faults.load import ActionFailed, Load
from tests.faults.process_monitor import ProcessMonitor
from tests.support.receiver import Receiver
from tests.support.waiting import eventually

FAULTS_PER_ROUND = 20
WARM_UP_S = 4
# Faults begin once these have succeeded, so that there is something to break.
WARM_UP_ACTIONS = {"wake", "open_instance", "run_in_session"}
# A violation that lasts this long past the deadline counts as stuck, not as slow.
STUCK_AFTER_S = 60


class Timing(NamedTuple):
    """The timing of a run, in seconds. Pauses and gaps are random, up to these values."""

    tenants_pause: float
    faults_gap: float
    outage: float
    settle: float


FULL = Timing(tenants_pause=0.9, faults_gap=3.5, outage=30, settle=30)
# The short run shares its processors with the other tests.
SHORT = Timing(tenants_pause=2, faults_gap=2, outage=6, settle=90)


class FaultRun:
    def __init__(self, fleet, backend, seed, timing):
        self.fleet, self.backend, self.seed, self.timing = fleet, backend, seed, timing
        self.faults, self.history, self.violations = (
            Faults(fleet, backend, timing.outage),
            [f"Seed {seed}"],
            [],
        )
        self.log_offset, self._received, self._stuck = fleet.log.stat().st_size, [], set()

    def execute(self, count):
        plan = self.faults.plan(self.seed, count)
        with ExitStack() as running:
            # A node dies with the thread that started it, so these threads outlive the backend.
            self.threads = running.enter_context(ThreadPoolExecutor(FAULTS_PER_ROUND))
            running.enter_context(closing(self.backend))
            self.monitor, self.receiver = (
                running.enter_context(ProcessMonitor()),
                running.enter_context(Receiver()),
            )
            self._create_organization()
            for first in range(0, len(plan), FAULTS_PER_ROUND):
                self._inject_round(plan[first : first + FAULTS_PER_ROUND], first)
                self._settle("the last fault")
                self._record_violations(self.load.use_live_workloads())
                if first + FAULTS_PER_ROUND >= len(plan):
                    self._record_violations(forgeries.undetected(self))
                    self.load.deprecate_pools()
                state = self._settle("deleting everything", self._delete_everything)
                self.backend.delete_dead_nodes()
            self._summarize(state, plan)

    def received(self):
        """Return the ids of the events that have arrived."""
        for request in self.receiver.requests[len(self._received) :]:
            self._received.append(request.event["id"])
        return set(self._received)

    def _create_organization(self):
        self.organization = self.fleet.api.create("organizations", name=f"Faults {random_label(6)}")["id"]
        api = self.fleet.api.with_new_key(organization=self.organization)
        api.create("webhooks", url=self.receiver.url, events=["*"])
        self.load = Load(self.fleet, api, self.monitor, self.timing.tenants_pause)
        self.load.create_pools()

    def _inject_round(self, faults, first):
        with self.load.running(f"{self.seed}/{first}"):
            time.sleep(WARM_UP_S)
            eventually(lambda: self.load.has_done(WARM_UP_ACTIONS), 2 * self.timing.settle)
            futures = []
            for number, (name, rng) in enumerate(faults, first + 1):
                time.sleep(rng.uniform(0.5, self.timing.faults_gap))
                futures.append(self.threads.submit(self._inject_one, number, name, rng))
            for fault in futures:
                fault.result()
            self.last_fault_at = time.monotonic()

    def _inject_one(self, number, name, rng):
        line = self._log(f"Fault {number}: {name}")
        if how := self.faults.inject(name, rng):
            self.history[line] += f" ({how})"

    def _delete_everything(self):
        self.load.delete_everything()
        left = [each for kind in ("volumes", "snapshots") for each in self.load.api.all(kind, limit=50)]
        return [f"{each['id']} is not deleted" for each in left if each["state"] not in ("deleted", "error")]

    def _settle(self, after, step=None):
        """Wait for the eventual invariants, record all violations, and return the last Invariants.

        `step` runs before each poll, and returns further violations.
        """
        since, late, last = time.monotonic() if step else self.last_fault_at, [], ["nothing"]
        while True:
            waited = time.monotonic() - since
            state, unsettled = self._check(step, is_thorough=waited > self.timing.settle)
            if not unsettled or waited > self.timing.settle + STUCK_AFTER_S:
                break
            late, last = late or (unsettled if waited > self.timing.settle else []), unsettled
            time.sleep(1)
        outcome = "Not settled" if unsettled else "Settled"
        self._log(f"{outcome} {waited:.0f} s after {after} (load {os.getloadavg()[0]:.0f}). Last: {last[0]}")
        self._record_violations(f"Late: {each}" for each in late if each not in unsettled)
        self._record_violations(f"Stuck: {each}" for each in unsettled)
        self._stuck.update(unsettled)
        assert state, unsettled
        self._record_violations(violation for check in state.permanent_checks() for violation in check())
        return state

    def _check(self, step, *, is_thorough):
        """Return the current Invariants, or None in an outage, and the violations that are not known yet."""
        with suppress(psycopg.OperationalError, RuntimeUnavailable, ActionFailed):
            unsettled = [each for each in step() if each not in self._stuck] if step else []
            state = Invariants(self)
            for check in state.eventual_checks():
                if is_thorough or not unsettled:
                    unsettled += [each for each in check() if each not in self._stuck]
            return state, unsettled or ([] if self.fleet.all_replicas_are_up() else ["A process is not back"])
        return None, ["Kimo, its database or its runtime does not answer"]

    def _record_violations(self, violations):
        for violation in violations:
            if violation not in self.violations:
                self.violations.append(violation)
                self._log(f"VIOLATION {violation}")

    def _summarize(self, state, plan):
        """Log the run's totals, and record a violation if it did too little to prove anything."""
        seconds = Counter()
        for charge in state.charges():
            seconds[charge.meter] += (charge.ended_at - charge.started_at).total_seconds()
        compute = (f"tier1.{kind}_s" for kind in ("environment", "instance", "session"))
        self._record_violations(f"No {meter} was charged" for meter in compute if not seconds[meter])
        if len(plan) > FAULTS_PER_ROUND:
            self._record_violations(
                f"The load has never managed to {action}" for action in self.load.untried()
            )
        self._log(f"{len(plan)} faults: {dict(Counter(name for name, _ in plan))}")
        self._log(f"Made: {dict(Counter(state.by_id[each][0] for each in state.run_subjects))}")
        self._log(f"{len(self.load.writes)} writes were acknowledged")
        self._log(f"Done: {dict(self.load.done)}")
        self._log(f"Charged: { {meter: round(sum_s) for meter, sum_s in seconds.items()} }")
        self._log(f"{len(state.changes)} changes, and {len(self.received())} events delivered")
        failures = (each for each in state.changes if each.target.lower() in ("failed", "error"))
        for (kind, reason), count in sorted(
            Counter((each.kind, each.reason[:70]) for each in failures).items()
        ):
            self._log(f"Failed {count} times: {kind}, {reason}")

    def _log(self, message):
        """Print a line and add it to the history, and return its index there."""
        self.history.append(line := f"{time.strftime('%X', time.gmtime())} {message}")
        print(line, flush=True)
        return self.history.index(line)
