from celery import shared_task
from django.utils import timezone

from environments.runs import lifecycle
from environments.runs.models import KEPT_FOR, Run


@shared_task
def forget_old_runs() -> None:
    """A session's go with it, and these are the rest."""
    since = timezone.now() - KEPT_FOR
    lifecycle.forget(
        Run.objects.filter(created_at__lt=since, ended_at__lt=since).exclude(workplace_kind="session")
    )
