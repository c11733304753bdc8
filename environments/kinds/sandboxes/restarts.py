"""How a new session continues one that has ended: with its settings, its files and its name."""

from typing import Any

from django.db.models import Q

from billing.tiers import get_tier
from environments.kinds.sandboxes.endings import release_snapshots_of_name
from environments.kinds.sandboxes.models import Session, sessions
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import BEING_SAVED, Snapshot
from environments.volumes.models import Volume
from kimo.core.errors import Invalid, InvalidTransition, TryAgainSoon
from projects.models import Project

INHERITED = (
    *("tier", "volume_id", "env", "metadata", "public", "host_mask", "offline"),
    *("idle_timeout_s", "max_lifetime_s", "preemptible", "run_slots", "final_snapshot"),
    *("egress", "volume_mounts", "on_timeout", "auto_resume_s", "paused_retention_s", "token_key_ids"),
)
NAME_TAKEN = Invalid.field("name", "The project has a live session of this name.")


def find_by_name(project: Project, name: str) -> Session | None:
    """Return the project's session that has this name now, whether or not it has ended, or None."""
    return sessions().filter(project=project, name__iexact=name, has_name=True).first()


def has_kept_files(session: Session) -> bool:
    """Return whether the session has ended, and its files are saved, being saved, or in their folder."""
    if session.accepts_runs or session.discards_files:
        return False
    final = snapshots.find(session.final_snapshot_id)
    if final and final.state == Snapshot.State.ERROR:
        return session.workspace == Session.Workspace.STORED
    return final is not None and (final.is_usable or final.state in BEING_SAVED)


def can_wake(session: Session) -> bool:
    """Return whether the session has ended, and still has its name and the files to wake with."""
    return session.has_name and has_kept_files(session)


def find_earlier(project: Project, settings: dict[str, Any]) -> Session | None:
    """Lock and return the session that a new one continues: `restart_of`, or an ended one with its `name`.

    Returns None if there is none. Raises if `restart_of` is unknown, or the session has not finished ending.
    """
    if session_id := settings.get("restart_of"):
        if not (earlier := _lock_session(project, Q(pk=session_id))):
            raise Invalid.field("restart_of", f"The project {project.name!r} has no such session.")
    else:
        name = settings.get("name")
        earlier = _lock_session(project, Q(name__iexact=name, has_name=True)) if name else None
        if not (earlier and has_kept_files(earlier)):
            return None
    if earlier.accepts_runs:
        raise InvalidTransition(f"{earlier} is {earlier.state}. Only one that has ended can be restarted.")
    if _is_still_ending(earlier):
        raise TryAgainSoon(f"{earlier} is still ending, and its files may not be saved yet.", earlier.pk)
    return earlier


def inherited_settings(earlier: Session) -> dict[str, Any]:
    """Return the defaults that a new session takes from the earlier one."""
    settings = {name: getattr(earlier, name) for name in INHERITED}
    settings |= {"template": earlier.template_id, "restart_of": earlier.pk}
    return settings | {"name": earlier.name if earlier.has_name else ""}


def inherited_snapshot(earlier: Session) -> Snapshot | None:
    """Return the snapshot for a restart: the earlier session's final one, else its initial one, or None."""
    if (final := snapshots.find(earlier.final_snapshot_id)) and final.is_usable:
        return final
    initial = None if earlier.is_workspace_kept else snapshots.find(earlier.snapshot_id)
    # A free snapshot expires without its owner's doing, so that is no reason to reject the start.
    return None if initial and initial.is_free and not initial.is_usable else initial


def adopt_workspace(session: Session, earlier: Session) -> None:
    """Give the new session the folder kept after a failed final snapshot. Raises Invalid if it cannot fit."""
    if get_tier(session.tier).disk_mib < get_tier(earlier.tier).disk_mib:
        raise Invalid.field("tier", f"The workspace of {earlier} needs as much disk as its own tier has.")
    if session.definition.user != earlier.definition.user:
        raise Invalid.field("template", f"The workspace of {earlier} needs the same `user` as it had.")
    session.taken_workspace_id = earlier.workspace_id
    cleared = {"workspace_kept_until": None, "files_contact": None, "sealed_secret_env": ""}
    earlier.update_if_current(workspace=Session.Workspace.MOVED, due_at=session.due_at, **cleared)
    earlier.enqueue_reconcile()


def claim_name(session: Session, earlier: Session | None) -> None:
    """Move the name to the new, unsaved session, in its transaction. A unique index rejects a racing claim.

    Raises Invalid if the name is that of a live session, or of one other than `earlier` whose files are kept.
    """
    holder = _lock_session(session.project, Q(name__iexact=session.name, has_name=True))
    if holder and holder.accepts_runs:
        raise Invalid(NAME_TAKEN.message, NAME_TAKEN.fields)
    if holder and holder != earlier and has_kept_files(holder):
        raise Invalid.field("name", f"It is the name of {holder}, whose files are kept. Delete that first.")
    if holder:
        holder.update_if_current(has_name=False)
    if holder and holder != earlier:
        release_snapshots_of_name(holder)
    session.has_name, session.line_id = True, holder.line_id if holder and holder == earlier else session.pk


def is_asleep(session: Session) -> bool:
    """Lock the session's row, and return whether it has ended and still has its name and its files."""
    locked = _lock_session(session.project, Q(pk=session.pk, has_name=True))
    return locked is not None and has_kept_files(locked)


def release_name(session: Session) -> None:
    """Take the name from the session, so that no call wakes it and no snapshot is kept for it."""
    if session.has_name:
        session.retry_on_conflict(lambda: session.update_if_current(has_name=False))
        release_snapshots_of_name(session)


def _lock_session(project: Project, which: Q) -> Session | None:
    """Lock and return the project's session that matches, or None. Call it in a transaction."""
    return Session.objects.select_for_update(no_key=True).filter(which, project=project).first()


def _is_still_ending(session: Session) -> bool:
    """Return whether the session is still stopping, saving its files, or attached to a volume."""
    final = snapshots.find(session.final_snapshot_id)
    is_undecided = has_kept_files(session) and not (session.is_workspace_kept or (final and final.is_usable))
    has_volume = Volume.objects.filter(
        pk__in=session.volumes_by_path.values(), session_id=session.pk
    ).exists()
    return bool(session.live or is_undecided or has_volume or (final and final.state in BEING_SAVED))
