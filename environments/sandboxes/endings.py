"""From a cause to the arrows that end a session, whatever state it is in."""

from typing import Any

from django.db import transaction

from environments.sandboxes.models import STARTING_STATES, Cause, Session
from kimo.core.machine import Condition

State = Session.State


@transaction.atomic
def end(session: Session, cause: Cause, *where: Condition, actor: str) -> bool:
    """False means that another writer came first."""
    by: dict[str, Any] = {"reason": str(cause), "actor": actor, "cause": cause}
    if session.state in STARTING_STATES or (cause.is_failure and session.state != State.PAUSED):
        won = session.move(Session.fail, *where, **by)
    elif (won := session.move(Session.stop, *where, **by)) and cause.is_failure:
        session.move(Session.fail, **by)
    if won:
        session.hurry()
    return won
