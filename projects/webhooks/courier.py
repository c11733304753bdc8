"""Sends what is due to one webhook, and writes down what came of it."""

import threading
import time

from django.db import transaction
from django.utils import timezone

from kimo.core.crypto import Unreadable
from kimo.core.scheduling.backoff import Backoff
from kimo.core.scheduling.controllers import enqueue_reconcile
from projects.webhooks import breaker, messages
from projects.webhooks.models import PING, Attempt, Delivery, Webhook, due_deliveries
from projects.webhooks.transport import Transport

BACKOFF = Backoff((10, 30, 2 * 60, 10 * 60, 3600, 6 * 3600, 17 * 3600), jitter=0.1)
AT_ONCE = 8
READ_AHEAD = 64
REREAD_S = 0.5
# Then the webhook goes to the back of the queue, however much it has waiting.
TURN_S = 20
ACTOR = "courier"


def send_due(webhook_id: str, stopping: threading.Event) -> None:
    """Send the webhook's due deliveries for a while, unless another thread has its lease."""
    due = due_deliveries().filter(webhook=webhook_id)
    if due.exists() and (webhook := Webhook.objects.get(pk=webhook_id)).take_lease():
        with webhook.renewing_lease():
            Courier(webhook).run(stopping)
        if not stopping.is_set() and due.exists():
            enqueue_reconcile("delivery", webhook_id)


class Courier:
    def __init__(self, webhook: Webhook) -> None:
        self.webhook = webhook
        self.waiting: list[Delivery] = []
        self.read_at = 0.0
        self.under_way: dict[str, Delivery] = {}
        """By subject. Its next event waits, so that first attempts arrive in order."""

    def run(self, stopping: threading.Event) -> None:
        """Send deliveries until none is due, TURN_S has passed or the lease is lost. Hold the lease."""
        ends_at = time.monotonic() + TURN_S
        with Transport() as transport:
            while not stopping.is_set():
                found_work = time.monotonic() < ends_at and self._start_more(transport)
                if not (found_work or self.under_way):
                    return
                self.webhook.check_lease()
                if self.under_way:
                    self._write_down(transport.collect(seconds=REREAD_S))

    def _start_more(self, transport: Transport) -> bool:
        """Returns whether anything was due."""
        if not self.waiting or time.monotonic() - self.read_at > REREAD_S:
            busy = [delivery.pk for delivery in self.under_way.values()]
            due = due_deliveries().filter(webhook=self.webhook).exclude(pk__in=busy)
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
            delivery.transition_to(Delivery.abandon, reason=f"Its webhook is {webhook.state}", actor=ACTOR)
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
    if ended := [
        each.delivery for each in kept if each.delivery.counts and not each.delivery.is_transitional
    ]:
        breaker.review(ended[0].webhook)


def _advance(attempt: Attempt) -> bool:
    delivery, reason = attempt.delivery, str(attempt)
    made = delivery.attempt_count
    if attempt.succeeded:
        return delivery.transition_to(Delivery.succeed, reason=reason, actor=ACTOR)
    if made >= len(BACKOFF.delays_s) or delivery.event.type == PING:
        return delivery.transition_to(Delivery.fail, reason=reason, actor=ACTOR)
    return delivery.update_if_current(
        attempt_count=made + 1, due_at=timezone.now() + BACKOFF.delay(made), reason=reason
    )
