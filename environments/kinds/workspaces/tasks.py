from contextlib import suppress

from celery import shared_task

from kimo.core.scheduling.leases import NoRoom
from kimo.core.scheduling.tasks import postponed_by_outages


@shared_task
def transfer(update_id: str) -> None:
    """Run in the porter: send an update's files to its helper pod, or have that make the new revision."""
    from environments.kinds.workspaces.transfers import carry_out  # Late, so that only the porter carries it.

    with postponed_by_outages(f"The update {update_id}"), suppress(NoRoom):
        carry_out(update_id)
