"""What must hold soon after the last fault. Each check yields a sentence for each breach."""

import re
import time
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from itertools import combinations, pairwise

import psycopg
from psycopg.rows import namedtuple_row

from environments.pools.models import Spare
from tests.kimo.test_machine import ARROWS
from tests.support.api import Snapshot
from tests.support.kept import files_of

MODELS = {model._meta.model_name: model for model in ARROWS}
BEGINNINGS = {
    "environment": {"starting", "active"},
    "instance": {"Pending"},
    "session": {"pending"},
    "run": {"queued"},
    "volume": {"creating"},
    "snapshot": {"creating"},
    "update": {"copying"},
    "node": {"provisioning"},
    "template": {"building"},
    "delivery": {"pending"},
}
PASSING = {
    "starting",
    "copying",
    "Pending",
    "Creating",
    "Unhealthy",
    "pending",
    "provisioning",
    "snapshotting",
}
PASSING |= {"stopping", "queued", "creating", "uploading", "deleting", "building", "warming", "dropped"}
WITH_POD = {
    "environment": {"active"},
    "instance": {"Running", "Unhealthy", "Expiring"},
    "session": {"running", "paused", "snapshotting"},
    "spare": {"ready"},
}
BILLED = {**WITH_POD, "volume": {"available", "attached"}, "snapshot": {"ready"}}
OVER = {"deleted", "error", "Expired", "Failed", "Deleted", "stopped", "expired"}
# A meter sees the program that wraps a pod's process, which is born a moment sooner and dies a moment later.
SLACK_S = 0.25
TEARDOWN = timedelta(seconds=10)


class Invariants:
    """As of one instant in the database. A `forgery` is SQL that changes a private copy of one table."""

    def __init__(self, run, forgery=None):
        self.run, self.fleet, self.witness = run, run.fleet, run.witness
        with psycopg.connect(self.fleet.home.database_url, row_factory=namedtuple_row) as database:
            database.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            if forgery:
                table = re.search(r"[a-z]+_[a-z]+", forgery)[0]
                database.execute(f"CREATE TEMPORARY TABLE {table} AS TABLE {table}; {forgery}")

            def read(table, columns="*", rest=""):
                return database.execute(f"SELECT {columns} FROM {table} {rest}").fetchall()

            self.now = read("now()")[0].now
            self.rows = {
                kind: read(model._meta.db_table) for kind, model in (MODELS | {"spare": Spare}).items()
            }
            self.changes, self.usage = read("core_change", rest="ORDER BY id"), read("billing_usage")
            self.events = read("webhooks_event", "id, subject, type, organization_id", "ORDER BY sequence")
            self.counters = dict(read("core_counter", "name, used"))
            self.pools, self.blocks = read("pools_pool"), read("snapshots_block", "count(*)")[0].count
            self.unbooked = read(
                "billing_stretch", "subject", "WHERE ended_at IS NOT NULL AND due_at IS NOT NULL"
            )
            self.seats = {seat.id: seat for seat in read("challenges_seat")}
        self.by_id = {row.id: (kind, row) for kind, rows in self.rows.items() for row in rows}
        self.traces = defaultdict(list)
        for change in self.changes:
            self.traces[change.subject].append(change)

    def settling(self):
        """These come to hold in time, the cheapest first."""
        return [
            self.nothing_is_stuck,
            self.books_are_kept,
            self.events_are_delivered,
            self.processes_match,
            self.nothing_is_leaked,
        ]

    def lasting(self):
        """No wait can mend these."""
        return [
            *(self.traces_are_legal, self.slots_are_counted, self.charges_are_earned),
            *(self.runs_start_once, self.volumes_have_one_user, self.nothing_crashes),
            self.writes_are_kept,
        ]

    def nothing_is_stuck(self):
        for kind, row in self.by_id.values():
            if kind == "node" and row.name in self.run.ground.dead:
                # One that died before it was first found healthy stays `provisioning`.
                if not row.problem or row.state == "ready":
                    yield f"{row.id} is dead, and still {row.state}"
            elif row.state in PASSING or (kind, row.state) == ("run", "running"):
                yield f"{row.id} is still {row.state}: {getattr(row, 'reason', '')}"
            elif row.state in BILLED.get(kind, ()):
                ends = [getattr(row, name, None) for name in ("expires_at", "idle_at")]
                if any(end and end < self.now for end in ends):
                    yield f"{row.id} is still {row.state}, past its time"
        for row in self.ours("environment", "active"):
            if row.agent_ttl_s < 60:
                yield f"{row.id} is still awake, though nobody uses it"
        for row in self.ours("session", "running", "paused"):
            if row.applied_pause_serial != row.pause_serial:
                yield f"{row.id} is {row.state}, and its pod has not followed"
        for row in self.ours("volume", "attached"):
            if self.by_id[row.session_id][1].ended_at:
                yield f"{row.id} is still attached to {row.session_id}, which has ended"
        for pool in self.pools:
            wanted = pool.size if self.by_id[pool.template_id][1].state == "ready" else None
            if sum(spare.pool_id == pool.id for spare in self.rows["spare"]) != wanted:
                yield f"{pool.id} does not have {wanted} spares. {pool.problem}"

    def books_are_kept(self):
        """A charge made while an arrow was being committed is cut back by the next round."""
        for stretch in self.unbooked:
            yield f"{stretch.subject} has a billed time that has ended, and is not booked"

    def events_are_delivered(self):
        received, types = self.run.received(), defaultdict(list)
        for event in self.events:
            types[event.subject].append(event.type)
            is_wanted = event.organization_id == self.run.organization and event.subject in self.run_subjects
            if is_wanted and event.id not in received:
                yield f"{event.type} of {event.subject} has not arrived"
        for subject in self.run_subjects:
            changes = [f"{each.kind}.{each.target.lower()}" for each in self.traces[subject]]
            if changes != types[subject]:
                yield f"{subject} has the changes {changes}, and the events {types[subject]}"

    def processes_match(self):
        running = {self.owner_of(life) for life in self.witness.alive()}
        for kind, states in WITH_POD.items():
            for row in self.ours(kind, *states):
                if row.id not in running:
                    yield f"{row.id} is {row.state}, and has no process"
        for owner in running - self.with_pods():
            yield f"A process of {owner} is left"

    def nothing_is_leaked(self):
        things, with_pods = Counter(self.run.ground.things()), self.with_pods()
        folders = {path.name for path in (self.run.ground.store / "v1").glob("*")}
        kept = {
            row.id for kind in ("environment", "volume") for row in self.rows[kind] if row.state not in OVER
        }
        has_sessions = self.ours("session", *WITH_POD["session"]) or self.rows["spare"]
        served = {
            row.id
            for row in (*self.rows["environment"], *self.rows["session"])
            if row.state != "deleted"
            and row.files_wanted_until
            and self.now < row.files_wanted_until + TEARDOWN
        }
        for thing, count in things.items():
            if thing.role == "files" and thing.owner in served:  # It stays for a while after a file call.
                continue
            if thing.role.startswith("measure") and has_sessions:  # It measures their disks.
                continue
            # A sleeping environment keeps its policy and its secrets.
            owners = with_pods | kept if thing.kind in ("NetworkPolicy", "Secret", "Disk") else with_pods
            if thing.owner not in owners or thing.role != "main" or (count > 1 and thing.kind != "Secret"):
                yield f"A {thing.kind} of {thing.owner} is left, for {thing.role}"
        for owner in folders - kept - with_pods:
            yield f"The workspace of {owner} is left"
        in_use = with_pods | {
            row.taken_workspace_id or row.id
            for row in self.rows["session"]
            if row.id in with_pods or (row.workspace == "stored" and row.workspace_kept_until)
        }
        for owner in {path.name for path in (self.run.ground.store / "sessions/v1").glob("*")} - in_use:
            yield f"The workspace of {owner} is left"
        for row in self.ours("volume", "available", "attached"):
            if ("Disk", row.id, "main") not in things:
                yield f"{row.id} is {row.state}, and has no disk"
        if self.blocks and all(row.state in OVER for row in self.rows["snapshot"]):
            yield f"{self.blocks} blocks are left, and no snapshot"

    def traces_are_legal(self):
        for kind, row in self.by_id.values():
            if kind == "spare":
                continue
            arrows = [(change.source, change.target) for change in self.traces[row.id]]
            is_whole = arrows and arrows[0][0] is None and arrows[-1][1] == row.state
            if not (
                is_whole
                and (kind not in BEGINNINGS or arrows[0][1] in BEGINNINGS[kind])
                and all(before[1] == after[0] for before, after in pairwise(arrows))
                and ARROWS[MODELS[kind]].issuperset(arrows[1:])
            ):
                yield f"{row.id} is {row.state} after {arrows}"

    def slots_are_counted(self):
        held = Counter()
        for kind in ("session", "instance", "volume", "snapshot"):
            for row in (row for row in self.rows[kind] if row.state not in {*OVER, "failed"}):
                if kind == "snapshot" and row.trigger not in ("request", "schedule"):
                    continue
                owners = [row.organization_id, row.project_id] if kind == "session" else [row.organization_id]
                if seat := kind == "instance" and self.seats[row.seat_id]:
                    owners = [f"{row.organization_id}/{seat.template_name}", f"{row.project_id}/{seat.team}"]
                held.update(f"{kind}s/{owner}" for owner in owners)
        for name in {*held, *self.counters}:
            is_slot = name.startswith(("sessions/", "instances/", "volumes/", "snapshots/"))
            if is_slot and held[name] != self.counters.get(name):
                yield f"{name} counts {self.counters.get(name)}, and {held[name]} are live"

    def charges_are_earned(self):
        lives, charges = defaultdict(list), defaultdict(list)
        for life in self.witness.lives:
            lives[self.owner_of(life)].append((life.born_at - SLACK_S, life.missed_at + SLACK_S))
        for row in self.charges():
            charges[row.subject].append(span := (row.started_at.timestamp(), row.ended_at.timestamp()))
            kind = self.by_id[row.subject][0]
            for gap in uncovered(span, self.billed_times(row)):
                yield f"{row.subject} is charged {row.meter} for {told(gap)}, when its state was free"
            for gap in uncovered(span, lives[row.subject]) if kind in WITH_POD else ():
                if self.witness.has_looked_within(*gap):
                    yield f"{row.subject} is charged {row.meter} for {told(gap)}, when it had no process"
            if row.meter.endswith("_s") and float(row.quantity) > span[1] - span[0] + 1e-5:
                yield f"{row.subject} is charged {row.quantity} s for {told(span)}"
        for subject, spans in charges.items():
            for earlier, later in pairwise(sorted(spans)):
                if later[0] < earlier[1]:
                    yield f"{subject} is charged twice for {told((later[0], earlier[1]))}"

    def runs_start_once(self):
        for token in self.witness.repeated_runs:
            yield f"The run {token} was started again"
        tokens = Counter()
        for run in self.rows["run"]:
            if token := re.search(r"ran-(\w+)", run.argv[-1]):
                tokens[token[1]] += 1
                if run.state == "succeeded" and bytes(run.stdout_head).decode().split() != [token[1]] * 2:
                    yield f"{run.id} has succeeded with the output {bytes(run.stdout_head)}"
        yield from (f"One request has made {n} runs of {token}" for token, n in tokens.items() if n > 1)

    def volumes_have_one_user(self):
        for one, other in combinations([life for life in self.witness.lives if life.volumes], 2):
            overlap = max(one.born_at, other.born_at) < min(one.seen_at, other.seen_at)
            if overlap and one.pod != other.pod and (shared := one.volumes & other.volumes):
                yield f"{self.owner_of(one)} and {self.owner_of(other)} both had {shared.pop()}"

    def writes_are_kept(self):
        """Each acknowledged write is in its workspace or in a snapshot, unless its owner deleted that."""
        load = self.run.load
        for target_id, name in load.writes:
            if not self.is_kept(target_id, name) and not load.discarded & {*self.heirs(target_id)}:
                yield f"{name} is lost, which {target_id} had acknowledged"

    def heirs(self, target_id):
        """Yields it, and the sessions that have taken over its folder."""
        yield target_id
        folder_id = getattr(self.by_id[target_id][1], "taken_workspace_id", "") or target_id
        yield from (row.id for row in self.rows["session"] if row.taken_workspace_id == folder_id)

    def is_kept(self, target_id, name):
        """The folder is read first, since it goes only after a snapshot is ready."""
        kind, row = self.by_id[target_id]
        is_session, api = kind == "session", self.run.load.api
        folder = (
            f"sessions/v1/{row.taken_workspace_id or row.id}" if is_session else f"v1/{row.id}/{row.revision}"
        )
        with suppress(FileNotFoundError):
            return (self.run.ground.store / folder / name).read_text() == name
        return target_id not in self.run.load.discarded and any(
            files_of(Snapshot(api, each)).get(name) == name.encode()
            for heir in self.heirs(target_id)
            for each in api.all("snapshots", state="ready", session_id=heir)
        )

    def nothing_crashes(self):
        yield from self.run.load.wrong_answers
        yield from self.fleet.crashes(self.run.log_offset)

    @cached_property
    def run_subjects(self):
        kinds = ("environment", "instance", "session", "run", "volume", "snapshot")
        return {row.id for kind in kinds for row in self.ours(kind)}

    def ours(self, kind, *states):
        """Other tests may have used this Kimo."""
        return [
            row
            for row in self.rows[kind]
            if getattr(row, "organization_id", self.run.organization) == self.run.organization
            and (row.state in states or not states)
        ]

    def charges(self):
        return [row for row in self.usage if row.organization_id == self.run.organization]

    def with_pods(self):
        return {row.id for kind, states in WITH_POD.items() for row in self.rows[kind] if row.state in states}

    def owner_of(self, life):
        return self.run.ground.owners.get(life.pod, life.pod)

    def billed_times(self, charge):
        states = BILLED[self.by_id[charge.subject][0]]
        states = {"paused"} if charge.meter.startswith("paused") else states - {"paused"}
        trace = self.traces[charge.subject]
        ends = [*(change.at.timestamp() for change in trace[1:]), float("inf")]
        return [
            (each.at.timestamp(), end) for each, end in zip(trace, ends, strict=True) if each.target in states
        ]


def uncovered(span, covers):
    start, end = span
    for since, until in sorted(covers):
        if start < min(since, end):
            yield start, min(since, end)
        start = max(start, until)
    if start < end:
        yield start, end


def told(span):
    return f"{span[1] - span[0]:.3f} s from {time.strftime('%X', time.gmtime(span[0]))}"
