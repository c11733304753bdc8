"""Removes the pod of a session that is ending, and then finishes the session."""

from collections.abc import Sequence
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from environments.controller import guests, helper_pods, pod_actions
from environments.kinds.sandboxes import decisions, leftovers, saving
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
from kimo.core.scheduling import deadlines

TEARDOWN_DEADLINE = timedelta(seconds=60)

State, Workspace = Session.State, Session.Workspace


def is_node_down(session: Session, node: Node | None) -> bool:
    """Return whether the node's reported problem is real, by asking the session's guest and the runtime."""
    if not (node and node.problem):
        return False
    is_doubtful = not decisions.is_surely_down(node, timezone.now())
    if is_doubtful and (not session.guest or guests.probe(session.guest)):
        return False
    # The row may be older than an outage in which the node recovered.
    return not any(host.uid == node.uid and not host.problem for host in current.nodes().list(node.name))


def tear_down(session: Session, pods: Sequence[Pod], node: Node | None, actor: str) -> timedelta | None:
    """Remove its pod, and then see to its files. Returns when to look again, or None if nothing is left."""
    trouble, final = "It is still terminating", snapshots.find(session.final_snapshot_id)
    own = [pod for pod in pods if pod.ref.role == MAIN]
    if session.workspace == Workspace.IN_POD and final and final.state == Snapshot.State.CREATING:
        saving.make_way(session, own)
        return deadlines.REQUEUE_AFTER
    if own and session.workspace in (Workspace.REMOVING, Workspace.REMOVED):
        # This pod was made late, and has made its folder again. So no removal from before it counts.
        helper_pods.run_only(None, [pod for pod in pods if pod not in own])
        session.update_if_current(workspace=Workspace.REMOVING)
    try:
        is_gone = pod_actions.tear_down(session.ref, own)
    except RuntimeUnavailable as refusal:  # It did list the pods, so this is no outage.
        is_gone, trouble = False, refusal.message.rstrip(".")
    if is_gone:
        _finish(session, final, actor)
        wait = leftovers.tend(session, final, pods, actor)
        return deadlines.REQUEUE_AFTER if session.live else wait
    if session.state == State.STOPPING:
        since, grace = (
            session.troubled_since or timezone.now(),
            timedelta(seconds=own[0].grace_s if own else 0),
        )
        if node and is_node_down(session, node):
            end(session, decisions.host_failure(node), actor=actor)
        elif timezone.now() - since > TEARDOWN_DEADLINE + grace:
            end(session, Cause(Reason.HOST_FAILURE, f"Its pod could not be removed. {trouble}"), actor=actor)
        elif not session.troubled_since:
            session.update_if_current(troubled_since=since)
    return deadlines.REQUEUE_AFTER


@transaction.atomic
def _finish(session: Session, final: Snapshot | None, actor: str) -> None:
    """With its pod gone, stop it. If its owner asked for a final snapshot, that must be ready first."""
    awaited = final.state if final and session.wants_final_snapshot else None
    if session.state == State.STOPPING and final and awaited == Snapshot.State.ERROR:
        is_kept = session.workspace == Workspace.STORED and not session.discards_files
        kept = ". Its workspace is kept" if is_kept else ""
        cause = Cause(Reason(session.state_reason), f"Its final snapshot failed. {final.reason}{kept}")
        session.transition_to(Session.fail, reason=str(cause), actor=actor, cause=cause)
    elif session.state == State.STOPPING and awaited not in BEING_SAVED:
        session.transition_to(Session.finish, reason=session.reason, actor=actor)
    if session.volume_id:
        volumes.detach(session.volume_id, session.pk, actor=actor)
