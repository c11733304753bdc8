"""The operations on a session. Each changes its row, and the reconciler makes the pod follow."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from billing.tiers import get_tier
from environments.catalog import lifecycle as catalog
from environments.kinds.sandboxes import (
    cleanup,
    deadlines,
    pausing,
    quotas,
    restarts,
    snapshotting,
    volume_mounts,
)
from environments.kinds.sandboxes.egress import policy as egress_policy
from environments.kinds.sandboxes.endings import end
from environments.kinds.sandboxes.models import MAX_LIFETIME_S, Cause, Reason, Session, sessions
from environments.kinds.sandboxes.pause_policy import OnTimeout
from environments.nodes import models as nodes
from environments.pools import lifecycle as pools
from environments.runs.reconciler import GUEST_TIMEOUT_S
from environments.runtime import current
from environments.snapshots import lifecycle as snapshots
from environments.snapshots.models import Snapshot
from environments.workloads import addresses, logins
from kimo.core import crypto
from kimo.core.db.connections import translate_unique_violations
from kimo.core.db.ids import new_id
from kimo.core.db.state_machine import Columns, Condition
from kimo.core.errors import Invalid, InvalidTransition, TryAgainSoon, Unavailable
from kimo.core.storage import disk
from projects.access import Scope
from projects.models import Project, project_is_not_halted
from projects.people import check_not_personal
from projects.quotas import enforce as enforce_quota

MAX_TOKEN_KEYS = 16
State = Session.State


@translate_unique_violations({"session_name": restarts.NAME_TAKEN})
def create(project: Project, *, actor: str, **settings: Any) -> Session:
    """Create a session in one transaction, so that a crash cannot leave it pending, and return it.

    It runs at once if it gets a spare, fails if no node could hold it, and otherwise is provisioning. Its
    files come from `snapshot` if that is given, or else from the session that `restart_of` or `name` refers
    to.
    """
    project.raise_if_halted()
    disk.admit_new_work()
    earlier = restarts.find_earlier(project, settings)
    if settings.get("restart_of"):
        nodes.check_can_restart(Session.kind)
    has_earlier_files = earlier is not None and "snapshot" not in settings
    if snapshot := settings.pop("snapshot", None):
        check_not_personal(snapshot.source_id)
    if earlier and has_earlier_files:
        snapshot = restarts.inherited_snapshot(earlier)
    from_snapshot: Columns = {"template": snapshot.template_id, "tier": snapshot.tier} if snapshot else {}
    inherited, asked_egress = restarts.inherited_settings(earlier) if earlier else {}, settings.get("egress")
    settings = from_snapshot | inherited | settings | {"snapshot_id": snapshot.pk if snapshot else ""}
    secret_env = settings.pop("secret_env", earlier.secret_env if earlier else None)
    session = _build_session(project, **settings)
    egress_policy.check_within_limit(session, asked_egress)
    egress_policy.check_enforceable(session)
    if earlier and has_earlier_files and earlier.is_workspace_kept and not snapshot:
        restarts.adopt_workspace(session, earlier)
    tier = get_tier(session.tier)
    shortage = nodes.explain_shortage(tier.cpu, tier.memory_mib)
    spare = pools.claim(session.template, Session.kind) if _can_use_spare(session, secret_env) else None
    session.id, session.warm = spare.id if spare else new_id(Session.id_prefix), spare is not None
    session.sealed_secret_env = crypto.seal(secret_env, session.pk) if secret_env else ""
    if session.on_timeout != OnTimeout.END:
        session.name = session.name or session.pk
    if session.name:
        restarts.claim_name(session, earlier)
    if snapshot:
        snapshotting.hold_snapshot(snapshot, session)
    quotas.reserve_slots(session)
    volume_mounts.attach(session, actor)
    session.save_new(reason="Admitted", actor=actor)
    if spare:
        session.transition_to(Session.provision, reason="Claimed from the pool", actor=actor)
        pod, guest = spare.pod, spare.guest_contact
        session.transition_to(
            Session.mark_running, reason="The guest answers", actor=actor, pod=pod, guest=guest
        )
    elif shortage:
        end(session, Cause(Reason.CAPACITY_UNAVAILABLE, shortage), actor=actor)
    else:
        session.transition_to(Session.provision, reason="Its pod is being made", actor=actor)
    enforce_quota(project.organization_id, project.pk)
    if not spare:  # A spare's pod lacks only its project's label, which can wait for the tick.
        session.enqueue_reconcile()
    return session


def wake(session: Session, *, actor: str, **settings: Any) -> Session:
    """Return the live session of this one's name, or start one with `settings`. Raises InvalidTransition."""
    for _ in range(3):
        named = restarts.find_by_name(session.project, session.name) if session.name else None
        latest = named or sessions().get(pk=session.pk)
        deadlines.end_if_overdue(latest, actor)
        if latest.accepts_runs:
            return latest
        if not restarts.can_wake(latest):
            raise InvalidTransition(f"This session is {latest.state} ({latest.reason}). Start another.")
        with transaction.atomic():
            if restarts.is_asleep(latest):  # Otherwise another caller has started or deleted it.
                return create(latest.project, actor=actor, restart_of=latest.pk, name=latest.name, **settings)
    raise TryAgainSoon("The session keeps changing.", session.pk)


def pause(session: Session, *, actor: str, is_lasting: bool = False) -> None:
    """Pause the session. A lasting pause keeps its files, under a name, after the hour is up."""
    is_lasting = is_lasting or session.has_id_as_name
    _pause_or_resume(session, Session.pause, "Paused on request", actor, is_lasting=is_lasting)


def resume(session: Session, *, actor: str) -> None:
    _pause_or_resume(session, Session.resume, "Resumed on request", actor, project_is_not_halted())


def take_snapshot(session: Session, *, actor: str, **settings: Any) -> Snapshot:
    """Begin a snapshot of a running, paused or sleeping session, or try a failed final one again."""
    disk.admit_new_work()
    if session.is_workspace_kept:
        session.project.raise_if_halted()
        settings["kept_for"] = Snapshot.KeptFor.OWNER
        return cleanup.retry_final_snapshot(session, reason="Asked for", actor=actor, **settings)
    snapshot_id = new_id(Snapshot.id_prefix)

    def attempt() -> bool:
        session.project.raise_if_halted()
        deadlines.end_if_overdue(session, actor)
        return snapshotting.begin_snapshot(session, actor, id=snapshot_id, **settings)

    session.retry_on_conflict(attempt)
    return Snapshot.objects.get(pk=snapshot_id)


def keep_alive(session: Session, *, actor: str) -> None:
    """Restart the session's idle timeout and reload its row. Raises InvalidTransition if it has ended."""
    prepare_for_use(session, actor=actor)
    session.refresh_from_db()


def set_time_left(session: Session, seconds: float, *, actor: str, at_least: bool = False) -> None:
    """Make the session expire `seconds` from now, or from a later start. `at_least` never shortens it."""

    def attempt() -> bool:
        prepare_for_use(session, actor=actor, touch=False)
        now = timezone.now()
        lifetime_s = (now - (session.started_at or now)).total_seconds() + seconds
        lifetime_s = max(lifetime_s, session.max_lifetime_s) if at_least else lifetime_s
        if lifetime_s > MAX_LIFETIME_S:
            raise Invalid(f"A session can last {MAX_LIFETIME_S // 86400} days from its start at most.")
        end_at = session.started_at + timedelta(seconds=lifetime_s) if session.started_at else None
        unchanged = Q(max_lifetime_s=session.max_lifetime_s) & ~Q(expires_at__lte=now)
        return session.update_if_current(unchanged, max_lifetime_s=lifetime_s, expires_at=end_at)

    session.retry_on_conflict(attempt)


def record_token_key(session: Session, key_id: str) -> None:
    """Record that the API key has been given an access token. Only the latest few keys are remembered."""

    def attempt() -> bool:
        known = session.token_key_ids
        latest = [*known, key_id][-MAX_TOKEN_KEYS:]
        return key_id in known or session.update_if_current(Q(token_key_ids=known), token_key_ids=latest)

    session.retry_on_conflict(attempt)


def prepare_for_use(session: Session, *, actor: str, touch: bool = True) -> None:
    """Check that a run, a file or a terminal may use the session, and with `touch` restart its idle timeout.

    Raises if its project is halted or it has ended. A session that is past a deadline is ended first.
    """
    session.project.raise_if_halted()
    deadlines.end_if_overdue(session, actor)
    if not session.accepts_runs:
        raise InvalidTransition(f"This session is {session.state} ({session.reason}). Start another.")
    if touch:
        session.touch()


def delete(session: Session, *, actor: str, final_snapshot: bool | None = None) -> None:
    """End the session, or if it has ended, remove the files that were kept without its owner's asking.

    Its name is released too, unless this call asks for a final snapshot, from which the name can then wake.
    """
    deadlines.end_if_overdue(session, actor)
    if not (final_snapshot or session.accepts_runs):
        is_unasked = final_snapshot is False or not session.wants_final_snapshot
        is_removable = is_unasked and restarts.has_kept_files(session)
        is_removed = is_removable and snapshotting.discard_kept_files(session, "Deleted on request", actor)
        if is_removed or session.has_name:
            restarts.release_name(session)
            return
    if final_snapshot is not None:
        _update_unless_ended(session, **{"keeps_files" if final_snapshot else "discards_files": True})
    _end_or_raise(session, Cause(Reason.CLIENT_DELETE, "Deleted on request"), actor)
    if not final_snapshot:
        restarts.release_name(session)


def terminate(session: Session, *, actor: str, reason: str = "") -> None:
    """End the session for staff, with `operator_terminated`. Its files are kept as after any other end."""
    _end_or_raise(session, Cause(Reason.OPERATOR_TERMINATED, reason or "Terminated by staff"), actor)


def kill(session: Session, *, actor: str, reason: str = "") -> None:
    """End the session with no final snapshot, or if it has ended, remove the files that were kept of it."""
    _update_unless_ended(session, discards_files=True)
    snapshot_reason = "Staff killed its session"
    if restarts.has_kept_files(session) and snapshotting.discard_kept_files(session, snapshot_reason, actor):
        return
    cause = Cause(Reason.POLICY_VIOLATION, reason or "Staff found that it broke a policy")
    _end_or_raise(session, cause, actor)
    # The end waits for a capture, which a hostile guest could drag out.
    if snapshots.cancel_capture(session.last_snapshot_id, reason=snapshot_reason, actor=actor):
        session.refresh_from_db()


def log_in(session: Session, port: str | None = None, *, scope: Scope) -> logins.Login:
    """Return a one-time login link to a port's name or number. The session must be live or able to wake."""
    if not restarts.can_wake(session):  # Otherwise the link wakes it.
        prepare_for_use(session, actor=scope.actor)
    if port and re.fullmatch(r"[1-9][0-9]{0,4}", port) and port not in session.urls:
        return logins.issue(session, scope, addresses.url(f"{port}-{session.host}"))
    return logins.issue_for_port(session, scope, port)


def _build_session(
    project: Project, template: str = "", volume_id: str | None = None, **settings: Any
) -> Session:
    """Return an unsaved session with its template and volumes resolved. Raises Invalid for bad settings."""
    if not template:
        raise Invalid.field("template", "Give this, or a `snapshot_id`.")
    version = catalog.resolve(project.organization_id, template)
    settings.setdefault("tier", version.definition.tier)
    settings |= volume_mounts.resolve(
        project, version.definition, volume_id, settings.get("volume_mounts") or {}
    )
    return Session(organization=project.organization, project=project, template=version, **settings)


def _can_use_spare(session: Session, secret_env: dict[str, str] | None) -> bool:
    """Return whether a spare from its template's pool would be the same as a pod made for this session."""
    definition = session.definition
    needs_variables = (session.env or secret_env) and not definition.runs_nothing
    has_files = session.snapshot_id or session.taken_workspace_id
    needs_own_pod = session.volumes_by_path or has_files or egress_policy.differs_from_template(session)
    return session.tier == definition.tier and not (needs_own_pod or needs_variables)


def _pause_or_resume(
    session: Session,
    transition: Callable[..., Columns],
    reason: str,
    actor: str,
    *where: Condition,
    **arguments: Any,
) -> None:
    """Make the transition, and after the commit apply it to the pod without waiting for a reconcile."""

    def attempt() -> bool:
        session.project.raise_if_halted()
        deadlines.end_if_overdue(session, actor)
        if session.state == State.PAUSED and session.is_being_captured:
            raise TryAgainSoon("A snapshot of the session is being captured.", session.pk)
        return session.transition_to(transition, *where, reason=reason, actor=actor, **arguments)

    def sync_pod() -> None:
        with suppress(Unavailable):  # The session stays due, so a reconcile tries again.
            for pod in current.workloads().list(session.pk):
                pausing.sync_pod(session, pod, actor, GUEST_TIMEOUT_S)
        session.enqueue_reconcile()

    session.retry_on_conflict(attempt)
    transaction.on_commit(sync_pod)


def _update_unless_ended(session: Session, **columns: Any) -> None:
    """Write the columns, with retries after a lost race, unless the session has begun to end."""
    session.retry_on_conflict(lambda: not session.accepts_runs or session.update_if_current(**columns))


def _end_or_raise(session: Session, cause: Cause, actor: str) -> None:
    """End the session, with retries after a lost race. Raises InvalidTransition if it has begun to end."""

    def attempt() -> bool:
        deadlines.end_if_overdue(session, actor)
        if not session.accepts_runs:
            raise InvalidTransition(f"Cannot end this session: it is {session.state} ({session.reason}).")
        return end(session, cause, actor=actor)

    session.retry_on_conflict(attempt)
