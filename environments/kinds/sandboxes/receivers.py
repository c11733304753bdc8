from typing import Any

from django.db.models import Q
from django.dispatch import receiver

from environments.kinds.sandboxes import clock, endings, saving
from environments.kinds.sandboxes.kind import KIND
from environments.kinds.sandboxes.models import STARTING_STATES, Session
from environments.runs.signals import used
from environments.snapshots.models import Snapshot
from kimo.core.models import Change
from kimo.core.signals import state_changed
from projects import signals


@receiver(signals.quota_changed)
def withdraw_excess(organization_id: str, actor: str, **_: Any) -> None:
    KIND.apply_policy_to(Q(organization=organization_id, state__in=STARTING_STATES), actor)


@receiver(state_changed, sender=Snapshot)
def follow_snapshot(instance: Snapshot, change: Change, **_: Any) -> None:
    if change.source in (Snapshot.State.CREATING, Snapshot.State.UPLOADING):
        saving.follow(instance, change.actor)
    elif change.target == Snapshot.State.DELETED and instance.session_id:
        # No sooner, since a restart holds the session's row while it waits for that of a ready snapshot.
        with_secrets = Session.objects.exclude(sealed_secret_env="")
        with_secrets.filter(final_snapshot_id=instance.pk).update(sealed_secret_env="")


@receiver(state_changed, sender=Session)
def release_snapshot_of_name(instance: Session, change: Change, **_: Any) -> None:
    has_own_files = change.target == Session.State.RUNNING or instance.has_run_command
    if change.source == Session.State.PROVISIONING and has_own_files:
        endings.release_snapshots_of_name(instance)


@receiver(used, sender=Session)
def put_off_idling(target: Session, **_: Any) -> None:
    clock.record_activity([(target.pk, target.idle_timeout_s)])
