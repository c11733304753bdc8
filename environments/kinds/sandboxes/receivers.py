from typing import Any

from django.db.models import Q
from django.dispatch import receiver

from environments.kinds.sandboxes import deadlines, endings, snapshotting
from environments.kinds.sandboxes.kind import KIND
from environments.kinds.sandboxes.models import STARTING_STATES, Session
from environments.runs.signals import target_used
from environments.snapshots.models import Snapshot
from kimo.core.models import Change
from kimo.core.signals import state_changed
from projects import signals


@receiver(signals.quota_changed)
def end_starts_over_quota(organization_id: str, actor: str, **_: Any) -> None:
    KIND.apply_policy_to(Q(organization=organization_id, state__in=STARTING_STATES), actor)


@receiver(state_changed, sender=Snapshot)
def update_session_of_snapshot(instance: Snapshot, change: Change, **_: Any) -> None:
    """Tell a session how its capture went, and erase its secrets once its final snapshot is deleted."""
    if change.source in (Snapshot.State.CREATING, Snapshot.State.UPLOADING):
        snapshotting.apply_snapshot_progress(instance, change.actor)
    elif change.target == Snapshot.State.DELETED and instance.session_id:
        # Not sooner, since a restart has the session's row locked while it waits to lock a ready snapshot's.
        with_secrets = Session.objects.exclude(sealed_secret_env="")
        with_secrets.filter(final_snapshot_id=instance.pk).update(sealed_secret_env="")


@receiver(state_changed, sender=Session)
def release_snapshot_of_name(instance: Session, change: Change, **_: Any) -> None:
    """Release the snapshots kept for a name, once its new session has started or may have changed files."""
    has_own_files = change.target == Session.State.RUNNING or instance.has_run_command
    if change.source == Session.State.PROVISIONING and has_own_files:
        endings.release_snapshots_of_name(instance)


@receiver(target_used, sender=Session)
def restart_idle_timeout(target: Session, **_: Any) -> None:
    deadlines.record_activity([(target.pk, target.idle_timeout_s)])
