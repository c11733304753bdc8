"""Keeps sessions within their tiers' disks on Kubernetes, where no kubelet measures the shared volume.

While sessions run, a helper pod stays to count their files: one for each user that they run as.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress

from environments.controller import guests, helper_pods, pod_actions
from environments.guest import bundle
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import STARTED, Cause, Reason, Session, sessions
from environments.kinds.sandboxes.pods import helper_user
from environments.nodes.models import is_closed
from environments.runtime import current, storage
from environments.runtime.pod import Pod
from environments.runtime.spec import Owner, PodRef, PodSpec
from kimo.core.db.connections import release_connection
from kimo.core.errors import Invalid
from kimo.core.models import installation_label

KIND = "disk"  # No controller has this name, so the watcher and the sweep leave these pods alone.
ROLE = "measure"
ACTOR = "porter"


def enforce_limits(key: str, actor: str) -> None:
    """End each session whose workspace takes more disk than its tier has."""
    by_user: dict[int, list[Session]] = defaultdict(list)
    for session in sessions().filter(STARTED, workspace=Session.Workspace.STORED):
        by_user[helper_user(session.template)].append(session)
    owner = Owner(KIND, f"{KIND}-{installation_label()}", "")
    jobs = {user: _helper_spec(owner, user) for user in by_user}
    pods, refs = current.workloads().list(owner.id), {job.ref for job in jobs.values()}
    for pod in pods:
        if pod.ref not in refs:
            pod_actions.delete_and_release(pod)
    if not (pods or jobs):
        pod_actions.release_helpers(owner.id)
    for user, job in jobs.items():
        helper = helper_pods.run(job, pods).pod
        if helper and (helper.ended or is_closed(helper.node)):
            pod_actions.delete(helper)
        elif helper and helper.is_running:
            _end_oversized(helper, by_user[user])


def _helper_spec(owner: Owner, user: int) -> PodSpec:
    """Return the spec of the helper pod that measures, as this Unix user, the workspaces of sessions."""
    spec = bundle.helper_pod_spec(PodRef(owner, f"{ROLE}-{user}"), storage.session_workspace(""))
    return storage.as_user(spec, user)


def _end_oversized(helper: Pod, measured: list[Session]) -> None:
    """Have the running helper pod measure these sessions, and end those that exceed their tier's disk."""
    limits = {}
    for session in measured:
        with suppress(Invalid):  # The operator has removed its tier.
            limits[session.workspace_id] = session.disk_limit_bytes
    release_connection()
    oversized = asyncio.run(guests.wait_for_helper(helper).find_oversized(limits))
    oversized_ids = [each.pk for each in measured if each.workspace_id in oversized]
    for session in sessions().filter(STARTED, pk__in=oversized_ids):
        detail = f"It used more disk than its tier has, which is {session.disk_limit_bytes // 2**20} MiB"
        end(session, Cause(Reason.POLICY_VIOLATION, detail), actor=ACTOR)
