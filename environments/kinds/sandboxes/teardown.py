"""Removes the pod of a session that is ending, and then finishes the session."""

from collections.abc import Sequence
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from environments.controller import guests, helper_pods, pod_actions
from environments.kinds.sandboxes import cleanup, decisions, snapshotting
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import Cause, Reason, Session
from environments.nodes.models import Node
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN
from environments.runtime.workloads import RuntimeUnavailable
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import BEING_SAVED, Snapshot
from environments.volumes import lifecycle as volumes
from kimo.core.scheduling.deadlines import REQUEUE_AFTER

TEARDOWN_DEADLINE = timedelta(seconds=60)

State, Workspace = Session.State, Session.Workspace


def is_node_down(session: Session, node: Node | None) -> bool:
    """Return whether the node's reported problem is real, by asking the session's guest and the runtime."""
    if not (node and node.problem):
        return False
    is_doubtful = not decisions.has_lasting_problem(node, timezone.now())
    if is_doubtful and (not session.guest or guests.probe(session.guest)):
        return False
    # The row may be older than an outage in which the node recovered.
    return not any(host.uid == node.uid and not host.problem for host in current.nodes().list(node.name))


def tear_down(session: Session, pods: Sequence[Pod], node: Node | None, actor: str) -> timedelta | None:
    """Remove an ending session's pod, then finish the session and clean up its workspace.

    A pod that will not go fails the session. Returns how soon to call again, or None if all is done.
    """
    problem, final = "It is still terminating", snapshots.find(session.final_snapshot_id)
    main_pods = [pod for pod in pods if pod.ref.role == MAIN]
    if session.workspace == Workspace.IN_POD and final and final.state == Snapshot.State.CREATING:
        snapshotting.thaw_for_capture(session, main_pods)
        return REQUEUE_AFTER
    if main_pods and session.workspace in (Workspace.REMOVING, Workspace.REMOVED):
        # This pod was created late and has made its folder again, so the removal must start over.
        helper_pods.run_only(None, [pod for pod in pods if pod not in main_pods])
        session.update_if_current(workspace=Workspace.REMOVING)
    try:
        is_gone = pod_actions.tear_down(session.ref, main_pods)
    except RuntimeUnavailable as error:  # The runtime has just listed the pods, so this is no outage.
        is_gone, problem = False, error.message.rstrip(".")
    if is_gone:
        _finish(session, final, actor)
        wait = cleanup.advance(session, final, pods, actor)
        return REQUEUE_AFTER if session.live else wait
    if session.state == State.STOPPING:
        since = session.troubled_since or timezone.now()
        grace = timedelta(seconds=main_pods[0].grace_s if main_pods else 0)
        if node and is_node_down(session, node):
            end(session, decisions.explain_node_failure(node), actor=actor)
        elif timezone.now() - since > TEARDOWN_DEADLINE + grace:
            end(session, Cause(Reason.HOST_FAILURE, f"Its pod could not be removed. {problem}"), actor=actor)
        elif not session.troubled_since:
            session.update_if_current(troubled_since=since)
    return REQUEUE_AFTER


@transaction.atomic
def _finish(session: Session, final: Snapshot | None, actor: str) -> None:
    """Mark a stopping session whose pod is gone as stopped, and detach its volumes.

    If its owner asked for a final snapshot, the session waits for that, and fails if the snapshot fails.
    """
    awaited = final.state if final and session.wants_final_snapshot else None
    if session.state == State.STOPPING and final and awaited == Snapshot.State.ERROR:
        is_kept = session.workspace == Workspace.STORED and not session.discards_files
        kept = ". Its workspace is kept" if is_kept else ""
        cause = Cause(Reason(session.state_reason), f"Its final snapshot failed. {final.reason}{kept}")
        session.transition_to(Session.fail, reason=str(cause), actor=actor, cause=cause)
    elif session.state == State.STOPPING and awaited not in BEING_SAVED:
        session.transition_to(Session.finish, reason=session.reason, actor=actor)
    volumes.detach(session.volumes_by_path.values(), session.pk, actor=actor)
