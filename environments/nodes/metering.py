"""Notices when a node's meter stops reporting or cannot list its pods, and when it works again."""

import logging
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Coalesce
from django.utils import timezone

from environments.nodes.models import LIVE, Node
from kimo.core.scheduling.controllers import Deadline
from projects.webhooks.lifecycle import emit_event

LAST_HEARD = Coalesce("meter_heard_at", "created_at")
SILENCE_DEADLINE = Deadline(
    Node.objects.filter(LIVE, meter_is_silent=False), LAST_HEARD, -timedelta(seconds=settings.METER_SILENCE_S)
)

log = logging.getLogger(__name__)


def mark_heard(node_name: str) -> None:
    """Record that the node's meter has just reported, and emit an event if it had been silent."""
    nodes = Node.objects.filter(LIVE, name=node_name)
    heard = {"meter_heard_at": timezone.now(), "meter_problem": ""}
    if not nodes.filter(meter_is_silent=False).update(**heard):
        _set_silence(nodes, is_silent=False, **heard)


def record_problem(node_name: str, problem: str) -> None:
    """Store why the node's meter cannot list its pods. The meter does not count as heard."""
    Node.objects.filter(LIVE, name=node_name).update(meter_problem=problem)


def mark_silent_meters(actor: str) -> None:
    """Flag, log and emit an event for each node whose meter has not reported for METER_SILENCE_S."""
    deadline = timezone.now() - timedelta(seconds=settings.METER_SILENCE_S)
    silent = Node.objects.alias(last=LAST_HEARD).filter(LIVE, last__lt=deadline)
    for node in _set_silence(silent, is_silent=True):
        log.warning("The meter of %s is silent, so what runs there is not charged until it reports.", node)


def _set_silence(nodes: QuerySet[Node], is_silent: bool, **columns: object) -> list[Node]:
    """Set `meter_is_silent` and `columns` on the nodes whose flag differs, emit events, and return them."""
    event = "node.meter_silent" if is_silent else "node.meter_heard"
    changing, changed = nodes.exclude(meter_is_silent=is_silent), []
    for node in changing:
        with transaction.atomic():
            if changing.filter(pk=node.pk).update(meter_is_silent=is_silent, **columns):
                status = {"state": node.state, "last_heard_at": node.meter_heard_at}
                emit_event(event, node.pk, node.event_data() | status)
                changed.append(node)
    return changed
