"""Runs the helper pod that serves a volume's files on request, and hands the volume over to a session."""

from collections.abc import Iterable, Sequence

from django.db.models import Q
from msgspec.structs import replace

from environments.controller import pod_actions
from environments.controller.helper_pods import HelperResult, Status
from environments.guest import bundle
from environments.guest.program.draining import MAX_DRAIN_S
from environments.runs import guest_requests
from environments.runtime import current, storage
from environments.runtime.pod import Pod
from environments.runtime.spec import FILE_SERVER, VOLUME_FOLDER, WORKSPACE_VARIABLE, Mount, PodRef, PodSpec
from environments.runtime.workloads import NeedsOperator
from environments.volumes import mounts
from environments.volumes.models import Volume

GRACE_S = MAX_DRAIN_S + 5


def sync(volume: Volume, pods: Sequence[Pod]) -> None:
    """Run the volume's file server while it is requested and allowed, and delete it otherwise."""
    if volume.is_file_server_requested and volume.may_use_file_server:
        _run(volume, pods)
        return
    is_not_renewed = Q(files_wanted_until=volume.files_wanted_until)
    is_recorded = volume.files_contact or volume.files_problem
    if not is_recorded or volume.update_if_current(is_not_renewed, files_contact=None, files_problem=""):
        for pod in pods:
            pod_actions.delete(pod)  # It keeps its network policy while it finishes its calls.


def vacate(volume_ids: Iterable[str]) -> bool:
    """Delete the file servers of volumes that have been attached, and return whether they are all gone."""
    pods = [pod for each in volume_ids for pod in current.workloads().list(each) if _is_file_server(pod)]
    for pod in pods:
        pod_actions.delete(pod)
    return not pods


def _run(volume: Volume, pods: Sequence[Pod]) -> None:
    """Take the file server one step towards serving, and record what keeps it from that."""
    try:
        helper = guest_requests.run_file_server(volume, _pod_spec(volume), pods)
    except NeedsOperator as error:
        helper = HelperResult(Status.FAILED, error.message)
    is_gated = helper.pod is not None and helper.pod.gated
    problem = helper.message if helper.failed or (helper.is_blocked and not is_gated) else ""
    is_current = (is_gated or problem != volume.files_problem) and volume.update_if_current(
        files_problem=problem
    )
    # The pod existed before that write, so a session that attaches the volume later sees it and waits.
    if helper.pod and is_gated and is_current:
        current.workloads().ungate(helper.pod)


def _pod_spec(volume: Volume) -> PodSpec:
    """Return the file server's pod. A helper acts as its workspace's owner, so the volume is that too."""
    workspace = Mount(WORKSPACE_VARIABLE, "", volume=volume.pk)
    spec = bundle.helper_pod_spec(PodRef(volume.owner, FILE_SERVER), workspace)
    spec = mounts.add_volumes(replace(spec, grace_s=GRACE_S), {VOLUME_FOLDER: volume.pk})
    return storage.as_user(spec, volume.helper_user)


def _is_file_server(pod: Pod) -> bool:
    return pod.ref.role == FILE_SERVER
