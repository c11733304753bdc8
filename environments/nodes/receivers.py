from typing import Any

from django.dispatch import receiver

from billing.signals import books_kept
from environments.nodes import metering


@receiver(books_kept)
def notice_silent_meters(**_: Any) -> None:
    metering.notice_silence()
