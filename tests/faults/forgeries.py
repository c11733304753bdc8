"""Proves that the invariant checks can fail, by giving them forged rows beside the real pods."""

from tests.faults.invariants import Invariants

EXTEND_USAGE = "UPDATE billing_usage SET ended_at = ended_at + '2 s'"
# Each entry has the SQL of a forgery, the check that must detect it, and words that the check must report.
FORGERIES = [
    ("UPDATE workspaces_environment SET state = 'starting'", "nothing_is_stuck", "still"),
    (
        "UPDATE workspaces_environment SET state = 'active', id = id || '-twin'",
        "processes_match_rows",
        "has no process",
    ),
    ("DELETE FROM pools_spare", "processes_match_rows", "A process of"),
    ("DELETE FROM pools_spare", "nothing_is_leaked", "A Pod of"),
    (
        "UPDATE billing_stretch SET ended_at = started_at, due_at = now()",
        "ended_intervals_are_settled",
        "not settled",
    ),
    ("UPDATE core_counter SET used = used + 1", "quota_counters_match_rows", "sessions/"),
    (
        "UPDATE webhooks_event SET id = 'lost' WHERE type = 'session.running'",
        "events_are_delivered",
        "arrived",
    ),
    ("DELETE FROM webhooks_event WHERE type = 'session.running'", "events_are_delivered", "and the events"),
    ("DELETE FROM core_change WHERE target = 'provisioning'", "traces_are_legal", "ses-"),
    (
        "DELETE FROM core_change WHERE target = 'provisioning';"
        "UPDATE core_change SET source = 'pending' WHERE source = 'provisioning'",
        "traces_are_legal",
        "('pending', 'running')",
    ),
    (EXTEND_USAGE, "charges_never_exceed_time_run", "when it had no process"),
    (EXTEND_USAGE, "charges_never_exceed_time_run", "when its state was free"),
    ("UPDATE billing_usage SET quantity = quantity + 0.001", "charges_never_exceed_time_run", " s for "),
    ("INSERT INTO billing_usage TABLE billing_usage", "charges_never_exceed_time_run", "charged twice"),
    ("UPDATE workspaces_environment SET revision = 9999", "writes_are_kept", "is lost"),
    ("INSERT INTO runs_run TABLE runs_run", "runs_start_once", "has made 2 runs"),
]


def undetected(run):
    """Yield a message for each forgery that its check misses. The pools must be full."""
    for forgery, check, words in FORGERIES:
        if not any(words in violation for violation in getattr(Invariants(run, forgery), check)()):
            yield f"{check} does not notice: {forgery}"
