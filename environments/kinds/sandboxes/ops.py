"""Retention and restore for sessions."""

from datetime import datetime

from django.db.models import Exists, OuterRef, Q

from environments.kinds.sandboxes.models import Session
from environments.kinds.sandboxes.restore import after_restore as after_restore
from environments.runs.ops import runs_rule, without_runs
from environments.snapshots.models import Snapshot
from kimo.ops.retention import Rule


def _old_sessions(cutoff: datetime) -> Q:
    """One whose final snapshot is kept stays too, for the session that will carry on from it."""
    kept = Snapshot.objects.filter(pk=OuterRef("final_snapshot_id"), state=Snapshot.State.READY)
    return Q(~Exists(kept), created_at__lt=cutoff, ended_at__lt=cutoff, due_at=None)


RETENTION_RULES = [
    runs_rule(
        lambda cutoff: Q(Exists(Session.objects.filter(_old_sessions(cutoff), pk=OuterRef("target_id"))))
    ),
    Rule(Session, without_runs(_old_sessions)),
]
