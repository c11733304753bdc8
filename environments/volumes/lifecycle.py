"""The operations on a volume."""

from collections.abc import Collection

from django.db.models import Q

from environments.volumes.models import LIVE, Volume
from kimo.core.db import counters
from kimo.core.db.connections import translate_unique_violations
from kimo.core.db.ids import random_label
from kimo.core.errors import Invalid, InvalidTransition, QuotaExceeded
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.storage import disk
from projects import quotas
from projects.models import Project

DEFAULT_SIZE_GIB = 1
MAX_VOLUMES = 1000
UNIQUE_ERRORS = {"volume_name": Invalid.field("name", "The project has a volume of this name.")}


def create(project: Project, *, size_gib: int, actor: str, name: str = "") -> Volume:
    """Create and return a volume, and queue the making of its disk. Raises QuotaExceeded at a limit."""
    project.raise_if_halted()
    disk.admit_new_work()
    name = name or f"volume-{random_label(6)}"
    volume = Volume(organization_id=project.organization_id, project=project, name=name, size_gib=size_gib)
    with translate_unique_violations(UNIQUE_ERRORS):
        if not counters.increment(volume.counter, MAX_VOLUMES):
            raise QuotaExceeded(f"An organization can have {MAX_VOLUMES} volumes. Delete one first.")
        volume.save_new(reason="Created", actor=actor)
        quotas.enforce(project.organization_id, project.pk, quotas.STORAGE)
        enqueue_reconcile(Volume.kind, volume.pk)
    return volume


def delete(volume: Volume, *, actor: str) -> None:
    """Begin to delete the volume and its data. Raises InvalidTransition unless available or in error."""

    def attempt() -> bool:
        if volume.state == Volume.State.ERROR:
            return volume.transition_to(Volume.discard, reason="Deleted on request", actor=actor)
        _check_available(volume, "deleted")
        return volume.transition_to(Volume.delete_data, reason="Deleted on request", actor=actor)

    volume.retry_on_conflict(attempt)
    enqueue_reconcile(Volume.kind, volume.pk)


def resolve(project: Project, name_or_id: str, field: str = "volume_id") -> Volume:
    """Return the project's volume with this id, or its live one with this name. Raises Invalid if none."""
    if volume := project.volumes.filter(Q(pk=name_or_id) | (Q(name__iexact=name_or_id) & LIVE)).first():
        return volume
    raise Invalid.field(field, f"The project {project.name!r} has no volume {name_or_id!r}.")


def attach(volume: Volume, session_id: str, *, helper_user: int, actor: str) -> None:
    """Reserve the volume for the session. Raises InvalidTransition unless it is available.

    The session's pod must stay gated until `file_server.vacate` has returned True.
    """

    def attempt() -> bool:
        _check_available(volume, "attached")
        columns = {"session_id": session_id, "helper_user": helper_user}
        return volume.transition_to(Volume.attach, reason=f"Attached to {session_id}", actor=actor, **columns)

    volume.retry_on_conflict(attempt)


def detach(volume_ids: Collection[str], session_id: str, *, actor: str) -> None:
    """Make those of the volumes available that this session has. Call it once the session's pod is gone."""
    for volume in Volume.objects.filter(pk__in=volume_ids, session_id=session_id).order_by("pk"):
        volume.transition_to(Volume.detach, reason=f"{session_id} has ended", actor=actor)


def _check_available(volume: Volume, action: str) -> None:
    if volume.state != Volume.State.AVAILABLE:
        status = f"in use by {volume.session_id}, until that has ended" if volume.session_id else volume.state
        raise InvalidTransition(f"The volume {volume} cannot be {action}: it is {status}.")
