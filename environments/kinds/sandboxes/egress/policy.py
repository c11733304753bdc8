"""Works out what a session may reach, and checks what it asks for."""

from environments.catalog import grants, isolation
from environments.catalog.pods import allowed_egress
from environments.kinds.sandboxes.models import Session
from environments.runtime import egress
from environments.runtime.egress import Egress
from kimo.core.errors import Invalid

StoredEgress = bool | list[str] | None


def limit_of(session: Session) -> Egress:
    """Return the most that the session can be given: its template's egress, or none if it is offline."""
    return False if session.offline else allowed_egress(session.template)


def in_force(session: Session) -> Egress:
    """Return what the session may reach. An egress that it has inherited is cut down to its template's."""
    limit = limit_of(session)
    return limit if session.egress is None else egress.intersect(_from_stored(session.egress), limit)


def differs_from_template(session: Session) -> bool:
    return in_force(session) != allowed_egress(session.template)


def needs_closed_network(session: Session) -> bool:
    """Return whether the session has itself asked to be kept from some of the network."""
    return session.offline or session.egress not in (None, True)


def check_enforceable(session: Session) -> None:
    """Raise Invalid if the runtime cannot keep the session to what it has asked for, or IsolationUnknown."""
    if needs_closed_network(session):
        isolation.check_offline("offline" if session.offline else "egress")
        grants.check_host_names(in_force(session))


def check_within_limit(session: Session, asked: StoredEgress) -> None:
    """Raise Invalid if that egress opens anything that the session's template does not.

    Whoever may start a session may not be allowed to change a template, and only staff open a private CIDR.
    """
    if asked and (beyond := egress.find_beyond(_from_stored(asked), limit_of(session))):
        what = "the whole internet" if beyond[0] == egress.ANYWHERE else beyond[0]
        cause = "it is offline" if session.offline else f"the `egress` of {session.template.name} lacks that"
        raise Invalid.field("egress", f"The session cannot be given {what}, because {cause}.")


def _from_stored(stored: bool | list[str]) -> Egress:
    return stored if isinstance(stored, bool) else tuple(stored)
