"""The operations that copy a session, by way of a snapshot."""

from datetime import timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone

from environments.kinds.sandboxes import lifecycle, restarts
from environments.kinds.sandboxes.models import Session, sessions
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from kimo.core.errors import KimoError, TryAgainSoon

# The snapshot is needed only until the forks are created, which then hold it.
FORK_SNAPSHOT_LIFETIME = timedelta(hours=1)


def take_snapshot_with_env(session: Session, *, actor: str, **settings: Any) -> Snapshot:
    """Begin a snapshot that keeps the session's variables too. Raises TryAgainSoon while it is busy."""
    if session.is_being_captured or (session.accepts_runs and session.is_transitional):
        raise TryAgainSoon(f"The session is {session.state}.", session.pk)
    return lifecycle.take_snapshot(session, actor=actor, env=session.run_variables, **settings)


def begin_fork(session: Session, *, actor: str) -> Snapshot:
    """Begin the free, short-lived snapshot that `create_forks` needs, and return it."""
    expires_at = timezone.now() + FORK_SNAPSHOT_LIFETIME
    return take_snapshot_with_env(
        session, actor=actor, kept_for=Snapshot.KeptFor.RECOVERY, expires_at=expires_at
    )


@transaction.atomic
def create_forks(snapshot: Snapshot, count: int, *, actor: str, **settings: Any) -> list[Session | KimoError]:
    """Return `count` sessions that start from a ready snapshot, or for each one why it cannot be created.

    They have the settings of the snapshot's source, and then `settings`. A repeated call creates no more.
    """
    snapshots.lock(snapshot.pk)
    source = sessions().get(pk=snapshot.source_id)
    later = sessions().filter(project=source.project, created_at__gte=snapshot.created_at)
    results: list[Session | KimoError] = list(later.filter(snapshot_id=snapshot.pk)[:count])
    settings = {name: getattr(source, name) for name in restarts.INHERITED} | settings
    while len(results) < count:
        try:
            results.append(
                lifecycle.create(
                    source.project, actor=actor, snapshot=snapshot, secret_env=snapshot.env, **settings
                )
            )
        except KimoError as error:
            results.append(error)
    return results
