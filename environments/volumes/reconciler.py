"""Makes a volume's disk, proves that it can be written, and removes it."""

from collections.abc import Sequence
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from environments.controller import pod_actions
from environments.runtime import current
from environments.runtime.pod import Phase, Pod
from environments.runtime.workloads import Declined, Rejected
from environments.volumes.models import ENDED_STATES, Volume
from kimo.core.scheduling import deadlines

REMOVAL_CHECK = timedelta(seconds=0.5)
State = Volume.State


def reconcile(volume_id: str, actor: str) -> None:
    # A disk with no row is left alone: after a restore from backup it may be someone's only copy.
    volume, pods = Volume.objects.filter(pk=volume_id).first(), current.workloads().list(volume_id)
    if volume is None:
        for pod in pods:
            pod_actions.dismiss(pod)
        return
    if volume.state == State.CREATING:
        _make(volume, pods, actor)
        if not pods and volume.state != State.CREATING:  # It may have got one just before it was given up.
            pods = current.workloads().list(volume_id)
    if volume.state == State.CREATING:
        deadlines.reschedule(volume, is_settled=False)
        return
    for pod in pods:
        pod_actions.dismiss(pod)
    is_settled = not pods
    if volume.state in (State.DELETING, *ENDED_STATES):
        is_settled &= _remove(volume, actor)
    is_fresh = volume.state == State.DELETING and timezone.now() - volume.changed_at < deadlines.RECHECK
    deadlines.reschedule(
        volume, is_settled=is_settled, after=REMOVAL_CHECK if is_fresh else deadlines.RECHECK
    )


def _make(volume: Volume, pods: Sequence[Pod], actor: str) -> None:
    try:
        if not pods:
            current.volumes().create(volume.pk, volume.size_gib)
        helper = pod_actions.run_helper(current.storage().try_out(volume.owner), pods)
    except (Rejected, Declined) as refusal:
        volume.move(Volume.fail, reason=f"It cannot be made: {refusal.message}", actor=actor)
        return
    cause = helper.explain() if helper else "It is being made"
    if helper and helper.phase == Phase.SUCCEEDED:
        volume.move(Volume.finish, reason="It has been made", actor=actor)
    elif helper and pod_actions.has_failed(helper):
        reason = f"It cannot be written. {cause}. {pod_actions.last_words(helper)}".strip()
        volume.move(Volume.fail, reason=reason, actor=actor)
    elif timezone.now() - volume.created_at > timedelta(seconds=settings.START_DEADLINE_S):
        volume.move(Volume.fail, reason=f"It was not made in time. {cause}", actor=actor)
    elif helper and helper.in_trouble and volume.reason != cause:
        volume.amend(reason=cause)


def _remove(volume: Volume, actor: str) -> bool:
    """Returns whether it is gone."""
    current.volumes().delete(volume.pk)
    if current.volumes().list(volume.pk):
        return False
    if volume.state == State.DELETING:
        volume.move(Volume.vanish, reason="Its data has been removed", actor=actor)
    return True
