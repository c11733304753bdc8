"""Retention and restore for volumes."""

from collections.abc import Iterator

from environments.runtime import current
from environments.volumes.models import Volume
from kimo.ops.restore import Restore
from kimo.ops.retention import Rule, in_states, trace_rule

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
