"""Changes a running session's egress, and makes its pod follow."""

from django.db import connection, transaction

from environments.kinds.sandboxes import deadlines
from environments.kinds.sandboxes.egress import policy
from environments.kinds.sandboxes.models import STARTING_STATES, Session, sessions
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN
from kimo.core.errors import Invalid, InvalidTransition, NotReady
from kimo.core.scheduling.deadlines import due_soon


def set_egress(session: Session, *, actor: str, egress: policy.StoredEgress) -> None:
    """Replace the session's own egress, or with None return to its template's, and apply that to its pod.

    Raises Unavailable if the runtime cannot be told now. The change is stored, and a reconcile applies it.
    """

    def attempt() -> bool:
        session.project.raise_if_halted()
        deadlines.end_if_overdue(session, actor)
        if session.state in STARTING_STATES:
            raise NotReady(f"This session is {session.state}. Change its egress once it runs.")
        if not session.started:
            raise InvalidTransition(f"This session is {session.state} ({session.reason}).")
        if session.offline and egress is not False:
            raise Invalid.field("egress", "It was created offline, with no network, and stays so.")
        policy.check_within_limit(session, egress)
        policy.check_enforceable(Session(template=session.template, offline=session.offline, egress=egress))
        return session.update_if_current(egress=egress, due_at=due_soon())

    def apply() -> None:
        for pod in current.workloads().list(session.pk):
            if pod.ref.role == MAIN and not pod.ended_or_terminating:
                _apply_latest(session, pod)

    session.retry_on_conflict(attempt)
    transaction.on_commit(apply)


def sync_pod(session: Session, pod: Pod) -> None:
    """Give the pod the session's egress, if it is known to have another or may have."""
    is_as_created = pod.egress is None and session.egress is None
    if not is_as_created and policy.limit_of(session) and pod.egress != policy.in_force(session):
        _apply_latest(session, pod)


@transaction.atomic
def _apply_latest(session: Session, pod: Pod) -> None:
    """Read the session's egress again and apply it, one caller at a time, so that no older one wins.

    The lock is not the row's, since no transition may have to wait for the runtime.
    """
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [f"egress/{session.pk}"])
    latest = sessions().get(pk=session.pk)
    if policy.limit_of(latest):
        current.workloads().set_egress(pod, policy.in_force(latest))
