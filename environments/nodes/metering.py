"""Kimo's side of the nodes' meters: their reports, and their silence."""

import logging
from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Coalesce
from django.utils import timezone

from billing import rating
from environments.meter.wire import Report
from environments.nodes.models import LIVE, Node
from kimo.core.scheduling.controllers import Deadline
from projects.webhooks.lifecycle import emit

LAST_HEARD = Coalesce("meter_heard_at", "created_at")
SILENCE_DEADLINE = Deadline(
    Node.objects.filter(LIVE, meter_is_silent=False), LAST_HEARD, -timedelta(seconds=settings.METER_SILENCE_S)
)

log = logging.getLogger(__name__)


def receive(report: Report) -> None:
    """All of it has been committed when this returns. A node that is gone may still be heard from."""
    sightings = [
        rating.Sighting(each.subject, each.generation, _moment(each.since), _moment(each.until))
        for each in report.sightings
        if each.since < each.until
    ]
    rating.confirm(report.node, sightings)
    nodes = Node.objects.filter(LIVE, name=report.node)
    if report.can_see and not nodes.filter(meter_is_silent=False).update(meter_heard_at=timezone.now()):
        _turn(nodes, "node.meter_heard", meter_is_silent=False, meter_heard_at=timezone.now())


def notice_silence(actor: str) -> None:
    """Its charges stand at its last report already. This tells staff."""
    deadline = timezone.now() - timedelta(seconds=settings.METER_SILENCE_S)
    heard = Node.objects.alias(last=LAST_HEARD)
    for node in _turn(heard.filter(LIVE, last__lt=deadline), "node.meter_silent", meter_is_silent=True):
        log.warning(
            "The meter of %s is silent, so what runs there is not charged for until it reports.", node
        )


def _turn(nodes: QuerySet[Node], event: str, *, meter_is_silent: bool, **columns: datetime) -> list[Node]:
    turning, turned = nodes.exclude(meter_is_silent=meter_is_silent), []
    for node in turning:
        with transaction.atomic():
            if turning.filter(pk=node.pk).update(meter_is_silent=meter_is_silent, **columns):
                emit(
                    event,
                    node.pk,
                    node.event_data() | {"state": node.state, "last_heard_at": node.meter_heard_at},
                )
                turned.append(node)
    return turned


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
