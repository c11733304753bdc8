"""Sends what is due to one webhook, and writes down what came of it."""

import random
import threading
import time
from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from kimo.core.crypto import Unreadable
from kimo.core.db.connections import release_connection
from kimo.core.scheduling.deadlines import LEASE, soon
from projects.webhooks import breaker, messages
from projects.webhooks.models import PING, Attempt, Delivery, Webhook, due_deliveries
from projects.webhooks.transport import Transport

RETRY_AFTER_S = (10, 30, 2 * 60, 10 * 60, 3600, 6 * 3600, 17 * 3600)
JITTER = 0.1
AT_ONCE = 8
READ_AHEAD = 64
REREAD_S = 0.5
# Then the webhook goes to the back of the queue, however much it has waiting.
TURN_S = 20
ACTOR = "courier"


class Courier:
    def __init__(self, webhook_id: str) -> None:
        self.webhook = Webhook.objects.filter(pk=webhook_id)
        self.webhook_id = webhook_id
        self.waiting: list[Delivery] = []
        self.read_at = 0.0
        self.under_way: dict[str, Delivery] = {}
        """By subject. Its next event waits, so that first attempts arrive in order."""

    def take_turn(self, stopping: threading.Event) -> bool:
        """Returns False if another worker has the webhook. If this one is killed, its lease runs out."""
        self.lease = soon()
        if not self.webhook.filter(leased_until__lte=timezone.now()).update(leased_until=self.lease):
            return False
        ends_at = time.monotonic() + TURN_S
        with Transport() as transport:
            while self._keep_lease() and not stopping.is_set():
                found_work = time.monotonic() < ends_at and self._start_more(transport)
                if self.under_way:
                    release_connection()
                    self._write_down(transport.collect(seconds=REREAD_S))
                elif not found_work:
                    break
            self.webhook.filter(leased_until=self.lease).update(leased_until=timezone.now())
        return True

    def _keep_lease(self) -> bool:
        if self.lease - timezone.now() > LEASE * 0.7:
            return True
        held, self.lease = self.lease, soon()
        return bool(self.webhook.filter(leased_until=held).update(leased_until=self.lease))

    def _start_more(self, transport: Transport) -> bool:
        """Returns whether anything was due."""
        if not self.waiting or time.monotonic() - self.read_at > REREAD_S:
            busy = [delivery.pk for delivery in self.under_way.values()]
            due = due_deliveries().filter(webhook=self.webhook_id).exclude(pk__in=busy)
            self.waiting = list(due.select_related("event", "webhook").order_by("due_at")[:READ_AHEAD])
            self.read_at = time.monotonic()
        due_now, self.waiting = self.waiting, []
        for delivery in due_now:
            if len(self.under_way) < AT_ONCE and delivery.event.subject not in self.under_way:
                self._start(delivery, transport)
            else:
                self.waiting.append(delivery)
        return bool(due_now)

    def _start(self, delivery: Delivery, transport: Transport) -> None:
        webhook, event = delivery.webhook, delivery.event
        if not (webhook.enabled or (event.type == PING and webhook.state == Webhook.State.DISABLED)):
            delivery.move(Delivery.abandon, reason=f"Its webhook is {webhook.state}", actor=ACTOR)
            return
        attempt, body = Attempt(delivery=delivery, url=webhook.url), messages.body(event)
        try:
            attempt.request_headers = messages.headers(event.pk, body, webhook.secrets)
        except Unreadable as problem:
            attempt.error = f"{problem.message} Rotate the webhook's secret"
            record(attempt)
        else:
            self.under_way[event.subject] = delivery
            transport.start(attempt, body)

    def _write_down(self, attempts: list[Attempt]) -> None:
        if attempts:
            record(*attempts)
        for attempt in attempts:
            del self.under_way[attempt.delivery.event.subject]


@transaction.atomic
def record(*attempts: Attempt) -> None:
    """All for one webhook. One that another courier has already written down is dropped."""
    kept = Attempt.objects.bulk_create(filter(_advance, attempts))
    if ended := [each.delivery for each in kept if each.delivery.counts and not each.delivery.passing]:
        breaker.review(ended[0].webhook)


def _advance(attempt: Attempt) -> bool:
    delivery, reason = attempt.delivery, str(attempt)
    made = delivery.attempt_count
    if attempt.succeeded:
        return delivery.move(Delivery.succeed, reason=reason, actor=ACTOR)
    if made >= len(RETRY_AFTER_S) or delivery.event.type == PING:
        return delivery.move(Delivery.fail, reason=reason, actor=ACTOR)
    pause = timedelta(seconds=RETRY_AFTER_S[made] * random.uniform(1 - JITTER, 1 + JITTER))
    return delivery.amend(attempt_count=made + 1, due_at=timezone.now() + pause, reason=reason)
