"""Creates a volume's disk, tests that it can be written, serves its files on request, and deletes it."""

from collections.abc import Sequence
from datetime import timedelta

from django.utils import timezone

from environments.controller import helper_pods, pod_actions
from environments.controller.helper_pods import HelperResult, Status
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import FILE_SERVER
from environments.runtime.workloads import NeedsOperator, SpecRejected
from environments.volumes import file_server
from environments.volumes.models import SESSION_KIND, Volume
from kimo.core.scheduling import deadlines
from kimo.core.scheduling.controllers import enqueue_reconcile

REMOVAL_POLL_INTERVAL = timedelta(seconds=0.5)
State = Volume.State


def reconcile(volume_id: str, actor: str) -> None:
    """Create or delete the volume's disk as its state requires, and remove helper pods that are done."""
    # A disk with no row is left alone: after a restore from backup it may be someone's only copy.
    volume, pods = Volume.objects.filter(pk=volume_id).first(), current.workloads().list(volume_id)
    if volume is None:
        pod_actions.delete_and_release(*pods)
        return
    if volume.state == State.CREATING:
        _create_disk(volume, pods, actor)
        if not pods and volume.state != State.CREATING:  # A helper pod may just have been created.
            pods = current.workloads().list(volume_id)
    if volume.state == State.CREATING:
        deadlines.reschedule(volume, is_settled=False)
        return
    if volume.state in Volume.billed_states:
        _maintain(volume, pods)
        return
    pod_actions.delete_and_release(*pods)
    if not pods:
        pod_actions.release_helpers(volume_id)
    is_settled = _delete_disk(volume, actor) and not pods
    is_new = volume.state == State.DELETING and timezone.now() - volume.changed_at < deadlines.REQUEUE_AFTER
    after = REMOVAL_POLL_INTERVAL if is_new else deadlines.REQUEUE_AFTER
    deadlines.reschedule(volume, is_settled=is_settled, after=after)


def _maintain(volume: Volume, pods: Sequence[Pod]) -> None:
    """Run or delete the file server of a volume that has its disk, and remove any other helper pod."""
    pod_actions.delete_and_release(*(pod for pod in pods if pod.ref.role != FILE_SERVER))
    file_server.sync(volume, [pod for pod in pods if pod.ref.role == FILE_SERVER])
    if is_settled := not (pods or volume.is_file_server_requested):
        pod_actions.release_helpers(volume.pk)
        if volume.session_id:  # It may have been waiting for the file server to go.
            enqueue_reconcile(SESSION_KIND, volume.session_id)
    deadlines.reschedule(volume, is_settled=is_settled)


def _create_disk(volume: Volume, pods: Sequence[Pod], actor: str) -> None:
    """Create the disk and run a helper pod that writes to it, then mark the volume available or failed."""
    try:
        if not pods:
            current.volumes().create(volume.pk, volume.size_gib)
        helper = helper_pods.run(current.storage().check_volume(volume.owner), pods)
    except (SpecRejected, NeedsOperator) as error:
        helper = HelperResult(Status.FAILED, error.message)
    if helper.succeeded:
        volume.transition_to(Volume.finish, reason="It has been made", actor=actor)
    elif helper.failed:
        problem = "It cannot be written." if helper.pod else "It cannot be made:"
        volume.transition_to(Volume.fail, reason=f"{problem} {helper.message}", actor=actor)
    elif timezone.now() - volume.created_at > pod_actions.start_timeout():
        volume.transition_to(Volume.fail, reason=f"It was not made in time. {helper.reason}", actor=actor)
    elif helper.is_blocked and volume.reason != helper.reason:
        volume.update_if_current(reason=helper.reason)


def _delete_disk(volume: Volume, actor: str) -> bool:
    """Delete the disk and return whether it is gone. Once it is, mark a DELETING volume deleted."""
    current.volumes().delete(volume.pk)
    if current.volumes().list(volume.pk):
        return False
    if volume.state == State.DELETING:
        volume.transition_to(Volume.mark_deleted, reason="Its data has been removed", actor=actor)
    return True
