"""After a restore from a backup, makes the rows of sessions agree with the folders on the shared volume."""

from collections.abc import Collection, Iterator

from django.db.models import Q
from django.utils import timezone

from environments.kinds.sandboxes.models import MAX_PAUSE, STARTED, Session
from environments.runtime import current
from environments.runtime.spec import MAIN
from environments.runtime.storage import SESSIONS
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import BEING_SAVED, Snapshot
from environments.workloads.survey import list_folders
from kimo.core.storage import spool
from kimo.ops.restore import Restore

# More pauses and resumes than can have followed a backup. A guest ignores a serial below its last one.
PAUSE_SERIAL_JUMP = 10**6

Workspace = Session.Workspace


def after_restore(restore: Restore) -> Iterator[str]:
    """Renew the started sessions, which may have been in use all along, and yield what is lost or unknown."""
    for session in Session.objects.filter(STARTED):
        is_paused = session.state == Session.State.PAUSED
        idle_at = timezone.now() + MAX_PAUSE if is_paused else session.idle_from_now()
        renewed = {"pause_serial": session.pause_serial + PAUSE_SERIAL_JUMP, "idle_at": idle_at}
        session.update_and_mark_due(**renewed, troubled_since=None)
        session.sync_billing_interval(timezone.now())
    refs = (pod.ref for pod in current.workloads().list())
    with_pods = {ref.owner.id for ref in refs if (ref.owner.kind, ref.role) == (Session.kind, MAIN)}
    return compare_folders(restore.once(list_folders).sessions, with_pods, actor=restore.actor)


def compare_folders(folders: Collection[str], with_pods: Collection[str], *, actor: str) -> Iterator[str]:
    """Record which workspaces are lost, and yield a message for each and for each session with no row.

    `folders` has the ids of the workspaces on the shared volume, and `with_pods` those of sessions with pods.
    """
    # An earlier call may have marked a started session's workspace as lost, before the operator put it back.
    stored = Q(workspace=Workspace.STORED) | Q(STARTED, workspace=Workspace.REMOVED)
    for session in Session.objects.filter(stored):
        if session.workspace_id in folders or session.pk in with_pods:
            session.update_if_current(workspace=Workspace.STORED)
        elif _record_loss(session, actor):
            yield f"The workspace of {session.pk} is missing. A restart has the files that it began with."
    found = {*folders, *with_pods}
    known = Session.objects.filter(Q(pk__in=found) | Q(taken_workspace_id__in=found))
    for session_id in sorted(found.difference(*known.values_list("pk", "taken_workspace_id"))):
        place = f"{SESSIONS}/" if current.has_shared_volume() else f"the claim kimo-{session_id}"
        yield f"The session {session_id} has no row. Its pod ends, and its files stay in {place}."


def _record_loss(session: Session, actor: str) -> bool:
    """Mark a missing workspace, so that it is not saved or adopted empty. Returns whether files are lost."""
    if session.started:
        return session.update_if_current(workspace=Workspace.REMOVED)
    final = snapshots.find(session.final_snapshot_id)
    if not final or final.state not in (*BEING_SAVED, final.State.ERROR) or _is_spooled(final):
        return False
    snapshots.discard(Q(pk=final.pk), reason="Its workspace was missing after a restore", actor=actor)
    initial_id = session.snapshot_id if session.restart_of else ""
    if session.has_name:
        snapshots.keep_for_name(initial_id, session.line_id)
    lost = {"workspace": Workspace.REMOVED, "workspace_kept_until": None}
    return session.update_if_current(**lost, final_snapshot_id=initial_id)


def _is_spooled(snapshot: Snapshot) -> bool:
    """Return whether the snapshot's capture is in this machine's spool, so that it can still be uploaded."""
    return bool(snapshot.spooled) and spool.path(snapshot.pk, snapshot.spooled["folder"]).exists()
