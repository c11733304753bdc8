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
from environments.control import logins
from environments.nodes import models as nodes
from environments.pools import lifecycle as pools
from environments.runs.reconciler import PATIENCE_S
from environments.runtime import current
from environments.sandboxes import clock, pausing, quotas, saving
from environments.sandboxes.endings import end
from environments.sandboxes.models import MAX_LIFETIME_S, Cause, Reason, Session
from environments.snapshots.models import Snapshot
from environments.volumes import lifecycle as volumes
from kimo.core import crypto, disk
from kimo.core.errors import Invalid, InvalidTransition, Unavailable
from kimo.core.ids import new_id
from kimo.core.machine import Columns, Condition
from projects.models import Project, project_admits

INHERITED = (
    *("tier", "volume_id", "env", "metadata"),
    *("idle_timeout_s", "max_lifetime_s", "preemptible", "run_slots", "final_snapshot"),
    *("public", "offline"),
)
State = Session.State


@transaction.atomic
def create(project: Project, *, actor: str, snapshot: Snapshot | None = None, **settings: Any) -> Session:
    """It is admitted and placed in one transaction, so a crash cannot leave it pending."""
    project.admit()
    disk.admit_new_work()
    inherited = _settings_of(project, settings["restart_of"]) if settings.get("restart_of") else {}
    saved: Columns = {"template": snapshot.template_id, "tier": snapshot.tier} if snapshot else {}
    settings = saved | inherited | settings | {"snapshot_id": snapshot.pk if snapshot else ""}
    secret_env = settings.pop("secret_env", None)
    session = _draft(project, **settings)
    tier = get_tier(session.tier)
    shortage = nodes.shortage(tier.cpu, tier.memory_mib)
    spare = pools.claim(session.template, Session.kind) if _can_be_warm(session, secret_env) else None
    session.id, session.warm = spare.id if spare else new_id(Session.id_prefix), spare is not None
    session.sealed_secret_env = crypto.seal(secret_env, session.pk) if secret_env else ""
    if snapshot:
        saving.begin_from(snapshot, session)
    quotas.take_slots(session)
    if session.volume:
        volumes.attach(session.volume, session.pk, actor=actor)
    session.begin(reason="Admitted", actor=actor)
    if spare:
        session.move(Session.place, reason="Claimed from the pool", actor=actor)
        session.move(
            Session.run, reason="The guest answers", actor=actor, pod=spare.pod, guest=spare.guest_contact
        )
    elif shortage:
        end(session, Cause(Reason.CAPACITY_UNAVAILABLE, shortage), actor=actor)
    else:
        session.move(Session.place, reason="Its pod is being made", actor=actor)
    if not spare:  # A spare's pod lacks only its project's label, which can wait for the tick.
        session.hurry()
    return session


def pause(session: Session, *, actor: str) -> None:
    _turn(session, Session.pause, "Paused on request", actor)


def resume(session: Session, *, actor: str) -> None:
    _turn(session, Session.resume, "Resumed on request", actor, project_admits())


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
        return session.amend(unchanged, max_lifetime_s=lifetime_s, expires_at=end_at)

    session.insist(attempt)


def enter(session: Session, *, actor: str, touch: bool = True) -> None:
    """Before a run, a file or a terminal. One whose time is up is not used once more."""
    session.project.admit()
    clock.catch_up(session, actor)
    if not session.takes_runs:
        raise InvalidTransition(f"This session is {session.state} ({session.reason}). Start another.")
    if touch:
        session.touch()


def delete(session: Session, *, actor: str, final_snapshot: bool | None = None) -> None:
    if final_snapshot is not None:
        session.insist(lambda: not session.takes_runs or session.amend(final_snapshot=final_snapshot))
    _end(session, Cause(Reason.CLIENT_DELETE, "Deleted on request"), actor)


def terminate(session: Session, *, actor: str, reason: str = "") -> None:
    _end(session, Cause(Reason.OPERATOR_TERMINATED, reason or "Terminated by staff"), actor)


def kill(session: Session, *, actor: str, reason: str = "") -> None:
    if session.takes_runs or not saving.call_off(session, actor):
        _end(session, Cause(Reason.POLICY_VIOLATION, reason or "Staff found that it broke a policy"), actor)
        saving.call_off(session, actor)


def log_in(session: Session, port: str | None = None, *, actor: str) -> logins.Login:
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


def _settings_of(project: Project, session_id: str) -> dict[str, Any]:
    if not (old := project.sessions.filter(pk=session_id).first()):
        raise Invalid.field("restart_of", f"The project {project.name!r} has no such session.")
    if old.live:
        raise InvalidTransition(f"{old} is {old.state}. Only one that has ended can be restarted.")
    return {"template": old.template_id, **{name: getattr(old, name) for name in INHERITED}}


def _can_be_warm(session: Session, secret_env: dict[str, str] | None) -> bool:
    definition = session.definition
    needs_variables = (session.env or secret_env) and not definition.runs_nothing
    is_special = session.volume or session.snapshot_id or (session.offline and definition.egress)
    return session.tier == definition.tier and not (is_special or needs_variables)


def _turn(
    session: Session, arrow: Callable[..., Columns], reason: str, actor: str, *where: Condition
) -> None:
    def attempt() -> bool:
        session.project.admit()
        clock.catch_up(session, actor)
        return session.move(arrow, *where, reason=reason, actor=actor)

    def align() -> None:
        with suppress(Unavailable):  # It stays due.
            for pod in current.workloads().list(session.pk):
                pausing.align(session, pod, actor, PATIENCE_S)
        session.hurry()

    session.insist(attempt)
    transaction.on_commit(align)


def _end(session: Session, cause: Cause, actor: str) -> None:
    def attempt() -> bool:
        clock.catch_up(session, actor)
        if not session.takes_runs:
            raise InvalidTransition(f"Cannot end this session: it is {session.state} ({session.reason}).")
        return end(session, cause, actor=actor)

    session.insist(attempt)
