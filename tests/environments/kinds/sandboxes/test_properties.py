"""Property tests that apply API calls, pod events, crashes and time in a seeded order to real pods."""

import os
import time
from collections import Counter as Tally
from contextlib import contextmanager, suppress
from itertools import chain, count, pairwise

import pytest
import time_machine
from django.db import connection
from hypothesis import HealthCheck, Phase, seed, settings, stateful
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule

from environments.kinds.sandboxes.models import LIVE, Session
from environments.runs.models import UNFINISHED, Run
from environments.runtime import current
from environments.snapshots.models import Block, Hold, Snapshot
from environments.volumes.models import Volume
from kimo.core.models import Change, Counter
from kimo.core.scheduling import scheduler
from kimo.core.scheduling.controllers import reconcile_or_enqueue
from tests.environments.snapshots.folders import stored_objects
from tests.kimo.test_state_machine import TRANSITIONS
from tests.support.runtimes import run_porter_tasks

QUOTA = 4
MODELS = {model.kind: model for model in (Session, Run, Volume, Snapshot)}
indexes = st.integers(0, 2)
crashes = st.sampled_from([None] * 24 + list(range(1, 17)))


class Crash(BaseException):
    pass


@contextmanager
def crashing_at_query(query):
    """Simulate a process crash just before database query number `query`, if there are that many."""
    numbers = count(1)

    def execute_or_crash(execute, *arguments):
        if query and next(numbers) >= query:
            raise Crash
        return execute(*arguments)

    with suppress(Crash), connection.execute_wrapper(execute_or_crash):
        yield


def recent_id(rows, number):
    ids = list(rows.order_by("-created_at").values_list("pk", flat=True)[:3])
    return ids[number % len(ids)] if ids else "none"


class SessionStateMachine(stateful.RuleBasedStateMachine):
    """No rule depends on what exists, so the steps are the same however fast the pods are."""

    def __init__(self, staff, organization, clock):
        super().__init__()
        self.api, self.organization, self.clock = staff, organization, clock
        self.first_change = Change.objects.latest("id").pk
        self.set_quota(QUOTA)
        self.api.volume()
        self.create(volume=False, lifetime=9000, starts=True, crash=None)
        self.work_until(lambda: not Volume.objects.filter(state="creating").exists())
        self.create(volume=True, lifetime=200, starts=True, crash=None)
        self.run(0, ["sleep 60", "true"], crash=None)
        self.run(1, ["true"], crash=None)
        self.work_until(lambda: not Run.objects.filter(UNFINISHED, target_id=self.session(1)).exists())

    def call(self, method, path, crash=None, **body):
        with crashing_at_query(crash):
            answer = self.api.request(method, path, json=body)
            assert answer.status_code in (200, 201, 400, 403, 404, 409, 429), answer.text

    def session(self, number):
        return recent_id(Session.objects.filter(LIVE), number)

    @rule(volume=st.booleans(), lifetime=st.sampled_from([200, 9000]), starts=st.booleans(), crash=crashes)
    def create(self, volume, lifetime, starts, crash):
        volume_id = recent_id(Volume.objects.all(), 0) if volume else None
        body = {"volume_id": volume_id, "idle_timeout_s": 300, "max_lifetime_s": lifetime, "run_slots": 1}
        self.call("POST", "sessions", crash, template="plain", **body)
        if starts:
            self.work_until(lambda: not Session.objects.filter(state="provisioning").exists())

    @rule(
        number=indexes,
        commands=st.lists(st.sampled_from(["true", "false", "sleep 60"]), min_size=1, max_size=3),
        crash=crashes,
    )
    def run(self, number, commands, crash):
        for command in commands:
            self.call("POST", f"sessions/{self.session(number)}/runs", crash, command=command)

    @rule(
        number=indexes,
        verbs=st.sampled_from([["pause"], ["resume"], ["pause", "resume"], ["kill"]]),
        crash=crashes,
    )
    def act(self, number, verbs, crash):
        for verb in verbs:
            self.call("POST", f"sessions/{self.session(number)}:{verb}", crash)

    @rule(number=indexes, final=st.booleans(), crash=crashes)
    def snapshot(self, number, final, crash):
        self.call("POST", f"sessions/{self.session(number)}:snapshot", crash, ttl=1000)
        if final:
            self.call("DELETE", f"sessions/{self.session(number)}", crash, final_snapshot=True)

    @rule(number=indexes, crash=crashes)
    def fork(self, number, crash):
        self.advance_snapshots(None)
        self.call(
            "POST", "sessions", crash, snapshot_id=recent_id(Snapshot.objects.all(), number), run_slots=1
        )

    @rule(crash=crashes)
    def advance_snapshots(self, crash):
        with crashing_at_query(crash and 3 * crash):
            run_porter_tasks()

    @rule(kind=st.sampled_from(list(MODELS)), number=indexes, crash=crashes)
    def delete(self, kind, number, crash):
        self.call("DELETE", f"{kind}s/{recent_id(MODELS[kind].objects.all(), number)}", crash)

    @rule(limit=st.sampled_from([1, QUOTA, QUOTA]))
    def set_quota(self, limit):
        self.call("PATCH", f"organizations/{self.organization.pk}", max_sessions=limit)

    @rule(number=indexes, event=st.sampled_from(["evict", "lose", "kill guest", "disable"]), crash=crashes)
    def inject_fault(self, number, event, crash):
        if event == "kill guest":
            self.call("POST", f"sessions/{self.session(number)}/runs", command="kill -9 $PPID")
        elif event == "disable":
            self.call("POST", "projects/default:disable", crash), self.call("POST", "projects/default:enable")
        else:
            for pod in current.workloads().list(self.session(number)):
                current.workloads().delete(pod, force=event == "lose")

    @rule(seconds=st.sampled_from([5, 5, 100, 250, 3700]), crash=crashes)
    def wait(self, seconds, crash):
        self.clock.shift(seconds)
        with crashing_at_query(crash and 5 * crash):
            scheduler.tick()

    @rule(kind=st.sampled_from(list(MODELS)), number=indexes, crash=crashes)
    def reconcile(self, kind, number, crash):
        owner_id = recent_id(MODELS[kind].objects.all(), number)
        with crashing_at_query(crash):
            reconcile_or_enqueue(kind, owner_id, "test")

    @invariant()
    def only_listed_transitions_occur(self):
        changes = list(
            Change.objects.filter(kind__in=MODELS, pk__gt=self.first_change).order_by("subject", "id")
        )
        for change in changes:
            assert change.source is None or (change.source, change.target) in TRANSITIONS[MODELS[change.kind]]
        for earlier, change in pairwise(changes):
            assert earlier.subject != change.subject or change.source == earlier.target
        last = {change.subject: change.target for change in changes}
        rows = (each.objects.filter(pk__in=last).values_list("pk", "state") for each in MODELS.values())
        assert dict(chain(*rows)) == last

    @invariant()
    def slots_in_use_equal_live_sessions(self):
        used = set(Counter.objects.filter(name__startswith="sessions/").values_list("used", flat=True)) or {0}
        assert used == {live := Session.objects.filter(LIVE).count()}
        assert live <= QUOTA
        assert not Session.objects.filter(~LIVE, state_reason="").exists()

    @invariant()
    def no_run_outlives_its_session(self):
        states = dict(Session.objects.values_list("pk", "state"))
        unfinished = Tally(Run.objects.filter(UNFINISHED).values_list("target_id", "state"))
        for (session_id, state), number in unfinished.items():
            if state == "running":
                assert (states[session_id] in Session.run_states, number) == (True, 1)
            else:
                assert states[session_id] in ("provisioning", "running", "snapshotting", "paused")

    @invariant()
    def a_volume_serves_one_session(self):
        users = Session.objects.filter(LIVE).exclude(volume=None).values_list("pk", "volume__session_id")
        assert all(user == holder for user, holder in users)

    def teardown(self):
        """Check that everything ends and is cleaned up once enough time has passed."""
        self.clock.shift(10_000)

        def is_cleaned_up():
            pods = [pod for pod in current.workloads().list() if pod.ref.owner.kind in MODELS]
            busy = [each.objects.exclude(due_at=None).exists() for each in MODELS.values()]
            for snapshot in Snapshot.objects.filter(state="ready"):
                self.call("DELETE", f"snapshots/{snapshot.pk}")
            if Session.objects.filter(LIVE).exists():
                self.clock.shift(10_000)
                return False
            busy.append(Snapshot.objects.filter(state="ready").exists())
            return not (pods or any(busy) or Volume.objects.filter(state="attached").exists())

        self.work_until(is_cleaned_up)
        assert not Run.objects.filter(UNFINISHED).exists()
        assert (Block.objects.count(), Hold.objects.count(), stored_objects()) == (0, 0, {})
        assert not [ref for ref in current.workloads().list_attachments() if ref.owner.kind in MODELS]
        for check in (self.only_listed_transitions_occur, self.slots_in_use_equal_live_sessions):
            check()

    def work_until(self, condition):
        """Run only the tick and the porter until `condition` holds. No sweep runs."""
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, [
                list(each.objects.exclude(due_at=None).values_list("pk", "state", "reason"))
                for each in MODELS.values()
            ]
            self.clock.shift(1)
            scheduler.tick(), run_porter_tasks()
            time.sleep(0.05)


@pytest.mark.slow
def test_invariants_hold_under_any_sequence_of_calls_and_crashes(staff, organization, runtime, sweep):
    staff.create(
        "templates",
        name="plain",
        user=0 if runtime.name == "local" else None,
        files={"note": "for snapshots"},
    )
    examples = int(os.environ.get("KIMO_TEST_EXAMPLES") or {"local": 8, "kubernetes": 3}[runtime.name])
    options = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    with time_machine.travel(time.time()) as clock:
        machine = seed(12)(lambda: SessionStateMachine(staff, organization, clock))
        stateful.run_state_machine_as_test(
            machine,
            settings=settings(
                max_examples=examples, stateful_step_count=30, phases=[Phase.generate], **options
            ),
        )
