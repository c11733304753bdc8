from contextlib import suppress

from celery import shared_task

from environments.catalog.models import Template
from environments.controller import pod_actions
from environments.runtime import current
from kimo.core.scheduling.leases import NoRoom
from kimo.core.scheduling.tasks import postponed_by_outages


@shared_task
def advance(template_id: str) -> None:
    from environments.builds.pipeline import reconcile  # Late, so that only the porter carries it.

    with postponed_by_outages(template_id), suppress(NoRoom):
        if not (template := Template.objects.filter(pk=template_id).first()):
            for pod in current.workloads().list(template_id, builders=True):
                pod_actions.dismiss(pod)
        elif template.take_lease():
            with template.renewing_lease():
                reconcile(template)
