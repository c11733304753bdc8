"""Retention and restore for volumes."""

from collections.abc import Iterator
from contextlib import suppress

from django.db.models import Q

from environments.runtime import current
from environments.volumes import lifecycle
from environments.volumes.models import LIVE, Volume
from kimo.core.errors import InvalidTransition
from kimo.ops.restore import Restore
from kimo.ops.retention import Rule, delete_all, in_states, trace_rule
from projects.models import Project

RETENTION_RULES = [Rule(Volume, in_states("deleted", "error", due_at=None)), trace_rule(Volume)]


def after_restore(restore: Restore) -> Iterator[str]:
    """Compare the volumes with the disks, charge only for volumes that have one, and yield warnings."""
    disks = current.volumes().list()
    # Skip the write test: if it failed, the disk would be removed with any data written since the backup.
    for volume in Volume.objects.filter(state=Volume.State.CREATING, pk__in=disks):
        volume.transition_to(Volume.finish, reason="Its disk was found after a restore", actor=restore.actor)
    for volume in Volume.objects.filter(state__in=Volume.billed_states):
        volume.restore_billing(volume.pk in disks)
        if volume.pk not in disks:
            yield f"The disk of {volume.pk} is missing. Restore it, or delete the volume."
    for volume_id in sorted(set(disks) - set(Volume.objects.values_list("pk", flat=True))):
        yield f"The disk {volume_id} has no volume. It is left as it is."


def purge_project(project: Project, actor: str) -> bool:
    """Delete the project's volumes, and once their disks are gone, their rows."""
    for volume in project.volumes.filter(state=Volume.State.AVAILABLE):
        with suppress(InvalidTransition):
            lifecycle.delete(volume, actor=actor)
    is_gone = not project.volumes.filter(LIVE | Q(due_at__isnull=False)).exists()
    return is_gone and delete_all(Volume, project=project)
