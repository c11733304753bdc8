"""What can be done to a session. Each function commits a fact, and `reconcile` makes the pod follow."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from billing.tiers import get_tier
from environments.catalog import lifecycle as catalog
from environments.kinds.sandboxes import clock, leftovers, pausing, quotas, restarts, saving
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import MAX_LIFETIME_S, Cause, Reason, Session, sessions
from environments.nodes import models as nodes
from environments.pools import lifecycle as pools
from environments.runs.reconciler import PATIENCE_S
from environments.runtime import current
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from environments.volumes import lifecycle as volumes
from environments.workloads import logins
from kimo.core import crypto
from kimo.core.db.connections import translate_unique_violations
from kimo.core.db.ids import new_id
from kimo.core.db.state_machine import Columns, Condition
from kimo.core.errors import Invalid, InvalidTransition, TryAgainSoon, Unavailable
from kimo.core.storage import disk
from projects.models import Project, project_admits

State = Session.State


@translate_unique_violations({"session_name": restarts.NAME_TAKEN})
def create(project: Project, *, actor: str, **settings: Any) -> Session:
    """Admit and place a session in one transaction, so that a crash cannot leave it pending.

    `snapshot` is what its workspace begins as. Unless that is given, a restart has the earlier one's files.
    """
    project.admit()
    disk.admit_new_work()
    earlier = restarts.find_earlier(project, settings)
    has_earlier_files = earlier is not None and "snapshot" not in settings
    snapshot = settings.pop("snapshot", None)
    snapshot = restarts.inherited_snapshot(earlier) if earlier and has_earlier_files else snapshot
    saved: Columns = {"template": snapshot.template_id, "tier": snapshot.tier} if snapshot else {}
    inherited = restarts.inherited_settings(earlier) if earlier else {}
    settings = saved | inherited | settings | {"snapshot_id": snapshot.pk if snapshot else ""}
    secret_env = settings.pop("secret_env", earlier.secret_env if earlier else None)
    session = _draft(project, **settings)
    if earlier and has_earlier_files and earlier.is_workspace_kept and not snapshot:
        restarts.take_workspace(session, earlier)
    tier = get_tier(session.tier)
    shortage = nodes.shortage(tier.cpu, tier.memory_mib)
    spare = pools.claim(session.template, Session.kind) if _can_be_warm(session, secret_env) else None
    session.id, session.warm = spare.id if spare else new_id(Session.id_prefix), spare is not None
    session.sealed_secret_env = crypto.seal(secret_env, session.pk) if secret_env else ""
    if session.name:
        restarts.take_name(session, earlier)
    if snapshot:
        saving.begin_from(snapshot, session)
    quotas.take_slots(session)
    if session.volume:
        volumes.attach(session.volume, session.pk, actor=actor)
    session.save_new(reason="Admitted", actor=actor)
    if spare:
        session.transition_to(Session.place, reason="Claimed from the pool", actor=actor)
        session.transition_to(
            Session.run, reason="The guest answers", actor=actor, pod=spare.pod, guest=spare.guest_contact
        )
    elif shortage:
        end(session, Cause(Reason.CAPACITY_UNAVAILABLE, shortage), actor=actor)
    else:
        session.transition_to(Session.place, reason="Its pod is being made", actor=actor)
    if not spare:  # A spare's pod lacks only its project's label, which can wait for the tick.
        session.enqueue_reconcile()
    return session


def wake(session: Session, *, actor: str) -> Session:
    """Return the live session that this one's name means, after starting it if the name is asleep."""
    for _ in range(3):
        latest = restarts.named(session.project, session.name) if session.name else None
        clock.catch_up(latest := latest or sessions().get(pk=session.pk), actor)
        if latest.takes_runs:
            return latest
        if not (latest.has_name and restarts.has_kept_files(latest)):
            raise InvalidTransition(f"This session is {latest.state} ({latest.reason}). Start another.")
        with transaction.atomic():
            if restarts.is_asleep(latest):  # Otherwise another caller has started or deleted it.
                return create(latest.project, actor=actor, restart_of=latest.pk, name=latest.name)
    raise TryAgainSoon("The session keeps changing.", session.pk)


def pause(session: Session, *, actor: str) -> None:
    _turn(session, Session.pause, "Paused on request", actor)


def resume(session: Session, *, actor: str) -> None:
    _turn(session, Session.resume, "Resumed on request", actor, project_admits())


def take_snapshot(session: Session, *, actor: str, **settings: Any) -> Snapshot:
    """Begin a snapshot of a running session, or try the final one of an ended session again."""
    disk.admit_new_work()
    if session.is_workspace_kept:
        session.project.admit()
        return leftovers.retry(
            session, reason="Asked for", actor=actor, kept_for=Snapshot.KeptFor.OWNER, **settings
        )
    snapshot_id = new_id(Snapshot.id_prefix)

    def attempt() -> bool:
        session.project.admit()
        clock.catch_up(session, actor)
        with transaction.atomic():
            columns = {"id": snapshot_id, **session.lineage, **settings}
            reason = f"{snapshot_id} is being captured"
            if won := session.transition_to(
                Session.snapshot, reason=reason, actor=actor, snapshot_id=snapshot_id
            ):
                snapshots.begin(session.template, reason="Asked for", actor=actor, **columns)
        return won

    session.retry_on_conflict(attempt)
    return Snapshot.objects.get(pk=snapshot_id)


def keep_alive(session: Session, *, actor: str) -> None:
    enter(session, actor=actor)
    session.refresh_from_db()


def end_in(session: Session, seconds: float, *, actor: str, at_least: bool = False) -> None:
    """Move the end of its lifetime to that far from now. With `at_least`, never to an earlier time."""

    def attempt() -> bool:
        enter(session, actor=actor, touch=False)
        now = timezone.now()
        lifetime_s = (now - (session.started_at or now)).total_seconds() + seconds
        lifetime_s = max(lifetime_s, session.max_lifetime_s) if at_least else lifetime_s
        if lifetime_s > MAX_LIFETIME_S:
            raise Invalid(f"A session can last {MAX_LIFETIME_S // 86400} days from its start at most.")
        end_at = session.started_at and session.started_at + timedelta(seconds=lifetime_s)
        unchanged = Q(max_lifetime_s=session.max_lifetime_s) & ~Q(expires_at__lte=now)
        return session.update_if_current(unchanged, max_lifetime_s=lifetime_s, expires_at=end_at)

    session.retry_on_conflict(attempt)


def enter(session: Session, *, actor: str, touch: bool = True) -> None:
    """Before a run, a file or a terminal. One whose time is up is not used once more."""
    session.project.admit()
    clock.catch_up(session, actor)
    if not session.takes_runs:
        raise InvalidTransition(f"This session is {session.state} ({session.reason}). Start another.")
    if touch:
        session.touch()


def delete(session: Session, *, actor: str, final_snapshot: bool | None = None) -> None:
    """End the session, or if it has ended, remove the files that were kept without its owner's asking.

    It frees its name too, unless this call asks for a final snapshot, in which the name then sleeps.
    """
    clock.catch_up(session, actor)
    if not (final_snapshot or session.takes_runs):
        is_unasked = final_snapshot is False or not session.wants_final_snapshot
        is_removable = is_unasked and restarts.has_kept_files(session)
        if (is_removable and saving.discard(session, "Deleted on request", actor)) or session.has_name:
            restarts.free_name(session)
            return
    if final_snapshot is not None:
        choice = {"keeps_files": True} if final_snapshot else {"discards_files": True}
        session.retry_on_conflict(lambda: not session.takes_runs or session.update_if_current(**choice))
    _end(session, Cause(Reason.CLIENT_DELETE, "Deleted on request"), actor)
    if not final_snapshot:
        restarts.free_name(session)


def terminate(session: Session, *, actor: str, reason: str = "") -> None:
    _end(session, Cause(Reason.OPERATOR_TERMINATED, reason or "Terminated by staff"), actor)


def kill(session: Session, *, actor: str, reason: str = "") -> None:
    """End the session with no final snapshot, or if it has ended, remove the files that were kept of it."""
    session.retry_on_conflict(
        lambda: not session.takes_runs or session.update_if_current(discards_files=True)
    )
    if not (restarts.has_kept_files(session) and saving.discard(session, "Staff killed its session", actor)):
        _end(session, Cause(Reason.POLICY_VIOLATION, reason or "Staff found that it broke a policy"), actor)
        saving.call_off(session, actor)


def log_in(session: Session, port: str | None = None, *, actor: str) -> logins.Login:
    if not (session.has_name and restarts.has_kept_files(session)):  # Then the visit will wake it.
        enter(session, actor=actor)
    return logins.issue(session, port, actor=actor)


def _draft(project: Project, template: str = "", volume_id: str | None = None, **settings: Any) -> Session:
    if not template:
        raise Invalid.field("template", "Give this, or a `snapshot_id`.")
    if settings.get("offline") and (problem := current.known_isolation().problem):
        raise Invalid.field("offline", f"No session can be taken offline, because {problem}.")
    version = catalog.resolve(project.organization_id, template)
    settings.setdefault("tier", version.definition.tier)
    volume = volumes.resolve(project, volume_id) if volume_id else None
    return Session(
        organization=project.organization, project=project, template=version, volume=volume, **settings
    )


def _can_be_warm(session: Session, secret_env: dict[str, str] | None) -> bool:
    definition = session.definition
    needs_variables = (session.env or secret_env) and not definition.runs_nothing
    has_files = session.snapshot_id or session.taken_workspace_id
    is_special = session.volume or has_files or (session.offline and definition.egress)
    return session.tier == definition.tier and not (is_special or needs_variables)


def _turn(
    session: Session, transition: Callable[..., Columns], reason: str, actor: str, *where: Condition
) -> None:
    def attempt() -> bool:
        session.project.admit()
        clock.catch_up(session, actor)
        return session.transition_to(transition, *where, reason=reason, actor=actor)

    def align() -> None:
        with suppress(Unavailable):  # It stays due.
            for pod in current.workloads().list(session.pk):
                pausing.align(session, pod, actor, PATIENCE_S)
        session.enqueue_reconcile()

    session.retry_on_conflict(attempt)
    transaction.on_commit(align)


def _end(session: Session, cause: Cause, actor: str) -> None:
    def attempt() -> bool:
        clock.catch_up(session, actor)
        if not session.takes_runs:
            raise InvalidTransition(f"Cannot end this session: it is {session.state} ({session.reason}).")
        return end(session, cause, actor=actor)

    session.retry_on_conflict(attempt)
