from celery import shared_task

from environments.kinds.sandboxes import measuring
from kimo.core.scheduling.tasks import postponed_by_outages


@shared_task
def measure_workspaces() -> None:
    with postponed_by_outages("The measurement of sessions' workspaces"):
        measuring.measure_all()
