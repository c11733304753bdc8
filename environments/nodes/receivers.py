from typing import Any

from django.dispatch import receiver

from billing.signals import books_kept
from environments.nodes import metering
from kimo.core.tasks import postponed_by_outages


@receiver(books_kept)
@postponed_by_outages("The look for silent meters")
def notice_silent_meters(**_: Any) -> None:
    metering.notice_silence()
