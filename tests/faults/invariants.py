"""The invariants that must hold soon after the last fault. Each check yields a message per violation."""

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
from tests.kimo.test_state_machine import TRANSITIONS
from tests.support.api import Snapshot
from tests.support.workspace_files import snapshot_files

MODELS = {model._meta.model_name: model for model in TRANSITIONS}
INITIAL_STATES = {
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
TRANSITIONAL = {
    "starting",
    "copying",
    "Pending",
    "Creating",
    "Unhealthy",
    "pending",
    "provisioning",
    "snapshotting",
}
TRANSITIONAL |= {"stopping", "queued", "creating", "uploading", "deleting", "building", "warming", "dropped"}
WITH_POD = {
    "environment": {"active"},
    "instance": {"Running", "Unhealthy", "Expiring"},
    "session": {"running", "paused", "snapshotting"},
    "spare": {"ready"},
}
BILLED = {**WITH_POD, "volume": {"available", "attached"}, "snapshot": {"ready"}}
FINAL_STATES = {"deleted", "error", "Expired", "Failed", "Deleted", "stopped", "expired"}
# A meter sees the wrapper of a pod's process, which starts a moment sooner and exits a moment later.
SLACK_S = 0.25
TEARDOWN = timedelta(seconds=10)


class Invariants:
    """Checks one snapshot of the database. A `forgery` is SQL that changes a private copy of one table.

    The rows come from plain SQL, so their attributes are column names, which may differ from field names.
    """

    def __init__(self, run, forgery=None):
        self.run, self.fleet, self.monitor = run, run.fleet, run.monitor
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
            self.unsettled_intervals = read(
                "billing_stretch", "subject", "WHERE ended_at IS NOT NULL AND due_at IS NOT NULL"
            )
            self.freezes = read("billing_stretch", "subject, started_at", "WHERE meter = 'paused_gib_month'")
            self.seats = {seat.id: seat for seat in read("challenges_seat")}
        self.by_id = {row.id: (kind, row) for kind, rows in self.rows.items() for row in rows}
        self.traces = defaultdict(list)
        for change in self.changes:
            self.traces[change.subject].append(change)

    def eventual_checks(self):
        """Return the checks that must pass eventually, the cheapest first."""
        return [
            self.nothing_is_stuck,
            self.ended_intervals_are_settled,
            self.events_are_delivered,
            self.processes_match_rows,
            self.nothing_is_leaked,
        ]

    def permanent_checks(self):
        """Return the checks whose violations no waiting can fix."""
        return [
            *(self.traces_are_legal, self.quota_counters_match_rows, self.charges_never_exceed_time_run),
            *(self.runs_start_once, self.volumes_have_one_user, self.nothing_crashes),
            self.writes_are_kept,
        ]

    def nothing_is_stuck(self):
        for kind, row in self.by_id.values():
            if kind == "node" and row.name in self.run.backend.dead_nodes:
                # A node that died before it was first found healthy stays `provisioning`.
                if not row.problem or row.state == "ready":
                    yield f"{row.id} is dead, and still {row.state}"
            elif row.state in TRANSITIONAL or (kind, row.state) == ("run", "running"):
                yield f"{row.id} is still {row.state}: {getattr(row, 'reason', '')}"
            elif row.state in BILLED.get(kind, ()):
                ends = [getattr(row, name, None) for name in ("expires_at", "idle_at")]
                if any(end and end < self.now for end in ends):
                    yield f"{row.id} is still {row.state}, past its time"
        for row in self.own_rows("environment", "active"):
            if row.agent_ttl_s < 60:
                yield f"{row.id} is still awake, though nobody uses it"
        for row in self.own_rows("session", "running", "paused"):
            if row.applied_turn != row.turn:  # These are the columns of the two pause serials.
                yield f"{row.id} is {row.state}, and its pod has not followed"
            elif row.state == "paused" and row.freeze_problem:
                yield f"{row.id} is paused, and still costs the running price: {row.freeze_problem}"
        for row in self.own_rows("volume", "attached"):
            if self.by_id[row.session_id][1].ended_at:
                yield f"{row.id} is still attached to {row.session_id}, which has ended"
        for pool in self.pools:
            size = pool.size if self.by_id[pool.template_id][1].state == "ready" else None
            if sum(spare.pool_id == pool.id for spare in self.rows["spare"]) != size:
                yield f"{pool.id} does not have {size} spares. {pool.problem}"

    def ended_intervals_are_settled(self):
        """Check that ended intervals are settled, which trims a charge that raced with a transition."""
        for interval in self.unsettled_intervals:
            yield f"{interval.subject} has a billing interval that has ended, and is not settled"

    def events_are_delivered(self):
        received, types = self.run.received(), defaultdict(list)
        for event in self.events:
            types[event.subject].append(event.type)
            is_expected = (
                event.organization_id == self.run.organization and event.subject in self.run_subjects
            )
            if is_expected and event.id not in received:
                yield f"{event.type} of {event.subject} has not arrived"
        for subject in self.run_subjects:
            changes = [f"{each.kind}.{each.target.lower()}" for each in self.traces[subject]]
            if changes != types[subject]:
                yield f"{subject} has the changes {changes}, and the events {types[subject]}"

    def processes_match_rows(self):
        running = {self.owner_of(record) for record in self.monitor.alive()}
        for kind, states in WITH_POD.items():
            for row in self.own_rows(kind, *states):
                if row.id not in running:
                    yield f"{row.id} is {row.state}, and has no process"
        for owner in running - self.with_pods():
            yield f"A process of {owner} is left"

    def nothing_is_leaked(self):
        objects, with_pods = Counter(self.run.backend.list_objects()), self.with_pods()
        folders = {path.name for path in (self.run.backend.store / "v1").glob("*")}
        kept = {
            row.id
            for kind in ("environment", "volume")
            for row in self.rows[kind]
            if row.state not in FINAL_STATES
        }
        has_environments = any(row.state != "deleted" for row in self.rows["environment"])
        has_sessions = self.own_rows("session", *WITH_POD["session"]) or self.rows["spare"]
        served = {
            row.id
            for row in (*self.rows["environment"], *self.rows["session"])
            if row.state != "deleted"
            and row.files_wanted_until
            and self.now < row.files_wanted_until + TEARDOWN
        }
        for found, count in objects.items():
            # A file server stays for a while after a file call.
            if found.role == "files" and found.owner in served:
                continue
            # This helper pod measures the workspaces of sessions and environments.
            if found.role.startswith("count") and (has_sessions or has_environments):
                continue
            # A sleeping environment keeps its policy and its secrets.
            owners = with_pods | kept if found.kind in ("NetworkPolicy", "Secret", "Disk") else with_pods
            if found.owner not in owners or found.role != "main" or (count > 1 and found.kind != "Secret"):
                yield f"A {found.kind} of {found.owner} is left, for {found.role}"
        for owner in folders - kept - with_pods:
            yield f"The workspace of {owner} is left"
        in_use = with_pods | {
            row.taken_workspace_id or row.id
            for row in self.rows["session"]
            if row.id in with_pods or (row.workspace == "stored" and row.workspace_kept_until)
        }
        for owner in {path.name for path in (self.run.backend.store / "sessions/v1").glob("*")} - in_use:
            yield f"The workspace of {owner} is left"
        for row in self.own_rows("volume", "available", "attached"):
            if ("Disk", row.id, "main") not in objects:
                yield f"{row.id} is {row.state}, and has no disk"
        if self.blocks and all(row.state in FINAL_STATES for row in self.rows["snapshot"]):
            yield f"{self.blocks} blocks are left, and no snapshot"

    def traces_are_legal(self):
        for kind, row in self.by_id.values():
            if kind == "spare":
                continue
            transitions = [(change.source, change.target) for change in self.traces[row.id]]
            is_complete = transitions and transitions[0][0] is None and transitions[-1][1] == row.state
            if not (
                is_complete
                and (kind not in INITIAL_STATES or transitions[0][1] in INITIAL_STATES[kind])
                and all(before[1] == after[0] for before, after in pairwise(transitions))
                and TRANSITIONS[MODELS[kind]].issuperset(transitions[1:])
            ):
                yield f"{row.id} is {row.state} after {transitions}"

    def quota_counters_match_rows(self):
        live_counts = Counter()
        for kind in ("session", "instance", "volume", "snapshot"):
            for row in (row for row in self.rows[kind] if row.state not in {*FINAL_STATES, "failed"}):
                if kind == "snapshot" and row.trigger not in ("request", "schedule"):
                    continue
                owners = [row.organization_id, row.project_id] if kind == "session" else [row.organization_id]
                if seat := kind == "instance" and self.seats[row.seat_id]:
                    owners = [f"{row.organization_id}/{seat.template_name}", f"{row.project_id}/{seat.team}"]
                live_counts.update(f"{kind}s/{owner}" for owner in owners)
        for name in {*live_counts, *self.counters}:
            is_slot = name.startswith(("sessions/", "instances/", "volumes/", "snapshots/"))
            if is_slot and live_counts[name] != self.counters.get(name):
                yield f"{name} counts {self.counters.get(name)}, and {live_counts[name]} are live"

    def charges_never_exceed_time_run(self):
        lifetimes, charges = defaultdict(list), defaultdict(list)
        for record in self.monitor.lifetimes:
            lifetimes[self.owner_of(record)].append((record.started_at - SLACK_S, record.gone_at + SLACK_S))
        for row in self.charges():
            charges[row.subject].append(span := (row.started_at.timestamp(), row.ended_at.timestamp()))
            kind = self.by_id[row.subject][0]
            for gap in uncovered(span, self.billed_times(row)):
                yield f"{row.subject} is charged {row.meter} for {describe(gap)}, when its state was free"
            for gap in uncovered(span, lifetimes[row.subject]) if kind in WITH_POD else ():
                if self.monitor.has_polled_within(*gap):
                    yield f"{row.subject} is charged {row.meter} for {describe(gap)}, when it had no process"
            if row.meter.endswith("_s") and float(row.quantity) > span[1] - span[0] + 1e-5:
                yield f"{row.subject} is charged {row.quantity} s for {describe(span)}"
        for subject, spans in charges.items():
            for earlier, later in pairwise(sorted(spans)):
                if later[0] < earlier[1]:
                    yield f"{subject} is charged twice for {describe((later[0], earlier[1]))}"

    def runs_start_once(self):
        for token in self.monitor.repeated_runs:
            yield f"The run {token} was started again"
        tokens = Counter()
        for run in self.rows["run"]:
            if token := re.search(r"ran-(\w+)", run.argv[-1]):
                tokens[token[1]] += 1
                if run.state == "succeeded" and bytes(run.stdout_head).decode().split() != [token[1]] * 2:
                    yield f"{run.id} has succeeded with the output {bytes(run.stdout_head)}"
        yield from (f"One request has made {n} runs of {token}" for token, n in tokens.items() if n > 1)

    def volumes_have_one_user(self):
        for one, other in combinations([record for record in self.monitor.lifetimes if record.volumes], 2):
            overlap = max(one.started_at, other.started_at) < min(one.last_seen_at, other.last_seen_at)
            if overlap and one.pod != other.pod and (shared := one.volumes & other.volumes):
                yield f"{self.owner_of(one)} and {self.owner_of(other)} both had {shared.pop()}"

    def writes_are_kept(self):
        """Check that each acknowledged write is in its workspace or a snapshot, unless that was deleted."""
        load = self.run.load
        for target_id, name in load.writes:
            if not self.is_kept(target_id, name) and not load.discarded & {
                *self.workspace_holders(target_id)
            }:
                yield f"{name} is lost, which {target_id} had acknowledged"

    def workspace_holders(self, target_id):
        """Yield `target_id`, and the ids of the sessions that have taken over its workspace."""
        yield target_id
        folder_id = getattr(self.by_id[target_id][1], "taken_workspace_id", "") or target_id
        yield from (row.id for row in self.rows["session"] if row.taken_workspace_id == folder_id)

    def is_kept(self, target_id, name):
        """Return whether the file is in the workspace or in a ready snapshot.

        The workspace is read first, since it is deleted only after a snapshot is ready.
        """
        kind, row = self.by_id[target_id]
        is_session, api = kind == "session", self.run.load.api
        folder = (
            f"sessions/v1/{row.taken_workspace_id or row.id}" if is_session else f"v1/{row.id}/{row.revision}"
        )
        with suppress(FileNotFoundError):
            return (self.run.backend.store / folder / name).read_text() == name
        return target_id not in self.run.load.discarded and any(
            snapshot_files(Snapshot(api, each)).get(name) == name.encode()
            for holder in self.workspace_holders(target_id)
            for each in api.all("snapshots", state="ready", session_id=holder)
        )

    def nothing_crashes(self):
        yield from self.run.load.wrong_responses
        yield from self.fleet.crashes(self.run.log_offset)

    @cached_property
    def run_subjects(self):
        kinds = ("environment", "instance", "session", "run", "volume", "snapshot")
        return {row.id for kind in kinds for row in self.own_rows(kind)}

    def own_rows(self, kind, *states):
        """Return the rows of that kind in this run's organization, in any of `states` if some are given."""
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

    def owner_of(self, record):
        return self.run.backend.owners.get(record.pod, record.pod)

    def billed_times(self, charge):
        """Return the (start, end) spans in which the charge's subject was in a state that its meter bills.

        A pause costs compute until its pod is known to be frozen, and again from a snapshot until then.
        """
        trace = self.traces[charge.subject]
        ends = [*(change.at.timestamp() for change in trace[1:]), float("inf")]

        def spans_in(states):
            pairs = zip(trace, ends, strict=True)
            return [(each.at.timestamp(), end) for each, end in pairs if each.target in states]

        pauses = spans_in({"paused"})
        if charge.meter.startswith("paused"):
            return pauses
        freezes = [each.started_at.timestamp() for each in self.freezes if each.subject == charge.subject]
        unfrozen = [(a, max((at for at in freezes if a <= at < b), default=b)) for a, b in pauses]
        captures = [
            row.created_at.timestamp() for row in self.rows["snapshot"] if row.source_id == charge.subject
        ]
        unfrozen += [
            (at, min([b, *(frozen for frozen in freezes if frozen > at)]))
            for a, b in pauses
            for at in captures
            if a <= at < b
        ]
        return spans_in(BILLED[self.by_id[charge.subject][0]] - {"paused"}) + unfrozen


def uncovered(span, covers):
    """Yield the parts of `span` that no span in `covers` overlaps."""
    start, end = span
    for since, until in sorted(covers):
        if start < min(since, end):
            yield start, min(since, end)
        start = max(start, until)
    if start < end:
        yield start, end


def describe(span):
    return f"{span[1] - span[0]:.3f} s from {time.strftime('%X', time.gmtime(span[0]))}"
