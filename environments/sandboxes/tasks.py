from celery import shared_task
from django.utils import timezone

from environments.runs.models import KEPT_FOR
from environments.sandboxes import lifecycle
from environments.sandboxes.models import Session

FORGOTTEN_AT_ONCE = 500


@shared_task
def forget_old_sessions() -> None:
    """With their runs, output and traces. One that is still due has a pod or a volume to let go of."""
    since = timezone.now() - KEPT_FOR
    old = Session.objects.filter(created_at__lt=since, ended_at__lt=since, due_at=None)
    while ids := list(old.values_list("pk", flat=True)[:FORGOTTEN_AT_ONCE]):
        for session_id in ids:
            lifecycle.forget(session_id)
