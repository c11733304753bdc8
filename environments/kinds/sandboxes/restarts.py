"""How a new session carries on from one that has ended: with its settings, its files and its name."""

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
    *("tier", "volume_id", "env", "metadata"),
    *("idle_timeout_s", "max_lifetime_s", "preemptible", "run_slots", "final_snapshot"),
    *("public", "offline"),
)
NAME_TAKEN = Invalid.field("name", "The project has a live session of this name.")


def named(project: Project, name: str) -> Session | None:
    """Return the session that the name means, whether or not it has ended."""
    return sessions().filter(project=project, name__iexact=name, has_name=True).first()


def has_kept_files(session: Session) -> bool:
    """Return whether the session has ended, and its files are saved, being saved, or in their folder."""
    if (
        session.takes_runs
        or session.discards_files
        or not (final := snapshots.find(session.final_snapshot_id))
    ):
        return False
    is_stored = session.workspace == Session.Workspace.STORED
    return (
        final.is_usable or final.state in BEING_SAVED or (final.state == Snapshot.State.ERROR and is_stored)
    )


def find_earlier(project: Project, settings: dict[str, Any]) -> Session | None:
    """Return the session to carry on from, with its row held: `restart_of`, or that of a sleeping name."""
    if session_id := settings.get("restart_of"):
        if not (earlier := _held(project, Q(pk=session_id))):
            raise Invalid.field("restart_of", f"The project {project.name!r} has no such session.")
    elif (
        not (name := settings.get("name"))
        or not (earlier := _held(project, Q(name__iexact=name, has_name=True)))
        or not has_kept_files(earlier)
    ):
        return None
    if earlier.takes_runs:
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
    """Return what a new session begins as: the earlier one's final snapshot, or else what that began as."""
    if (final := snapshots.find(earlier.final_snapshot_id)) and final.is_usable:
        return final
    began_as = None if earlier.is_workspace_kept else snapshots.find(earlier.snapshot_id)
    # One that Kimo took by itself has expired by itself, which is nothing to refuse a start for.
    return None if began_as and began_as.is_free and not began_as.is_usable else began_as


def take_workspace(session: Session, earlier: Session) -> None:
    """Give the new session the folder that was kept when the earlier one's final snapshot failed."""
    if get_tier(session.tier).disk_mib < get_tier(earlier.tier).disk_mib:
        raise Invalid.field("tier", f"The workspace of {earlier} needs as much disk as its own tier has.")
    if session.definition.user != earlier.definition.user:
        raise Invalid.field("template", f"The workspace of {earlier} needs the same `user` as it had.")
    session.taken_workspace_id = earlier.workspace_id
    gone = {"workspace_kept_until": None, "files_contact": None, "sealed_secret_env": ""}
    earlier.update_if_current(workspace=Session.Workspace.MOVED, due_at=session.due_at, **gone)
    earlier.enqueue_reconcile()


def take_name(session: Session, earlier: Session | None) -> None:
    """Make the new session the one that its name means. A unique index refuses a second live one."""
    holder = _held(session.project, Q(name__iexact=session.name, has_name=True))
    if holder and holder.takes_runs:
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
    held = _held(session.project, Q(pk=session.pk, has_name=True))
    return held is not None and has_kept_files(held)


def free_name(session: Session) -> None:
    """Make the session's name mean nothing, so that no call starts it again, and nothing is kept for it."""
    if session.has_name:
        session.retry_on_conflict(lambda: session.update_if_current(has_name=False))
        release_snapshots_of_name(session)


def _held(project: Project, which: Q) -> Session | None:
    return Session.objects.select_for_update(no_key=True).filter(which, project=project).first()


def _is_still_ending(session: Session) -> bool:
    final = snapshots.find(session.final_snapshot_id)
    is_undecided = has_kept_files(session) and not (session.is_workspace_kept or (final and final.is_usable))
    has_volume = (
        session.volume_id and Volume.objects.filter(pk=session.volume_id, session_id=session.pk).exists()
    )
    return bool(session.live or is_undecided or has_volume or (final and final.state in BEING_SAVED))
