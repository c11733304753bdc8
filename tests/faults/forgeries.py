"""A check that cannot fail proves nothing. So each is shown forged rows, beside the real pods."""

from tests.faults.invariants import Invariants

STRETCH = "UPDATE billing_usage SET ended_at = ended_at + '2 s'"
# A forgery, the check that must see through it, and what that must say.
FORGERIES = [
    ("UPDATE workspaces_environment SET state = 'starting'", "nothing_is_stuck", "still"),
    (
        "UPDATE workspaces_environment SET state = 'active', id = id || '-twin'",
        "processes_match",
        "has no process",
    ),
    ("DELETE FROM pools_spare", "processes_match", "A process of"),
    ("DELETE FROM pools_spare", "nothing_is_leaked", "A Pod of"),
    ("UPDATE billing_stretch SET ended_at = started_at, due_at = now()", "books_are_kept", "not booked"),
    ("UPDATE core_counter SET used = used + 1", "slots_are_counted", "sessions/"),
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
    (STRETCH, "charges_are_earned", "when it had no process"),
    (STRETCH, "charges_are_earned", "when its state was free"),
    ("UPDATE billing_usage SET quantity = quantity + 0.001", "charges_are_earned", " s for "),
    ("INSERT INTO billing_usage TABLE billing_usage", "charges_are_earned", "charged twice"),
    ("UPDATE workspaces_environment SET revision = 9999", "writes_are_kept", "is lost"),
    ("INSERT INTO runs_run TABLE runs_run", "runs_start_once", "has made 2 runs"),
]


def unnoticed(run):
    """While the pools are full."""
    for forgery, check, words in FORGERIES:
        if not any(words in breach for breach in getattr(Invariants(run, forgery), check)()):
            yield f"{check} does not notice: {forgery}"
