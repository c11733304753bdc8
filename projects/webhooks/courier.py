"""Sends the deliveries that are due to one webhook, and records each attempt."""

import threading
import time

from django.db import transaction
from django.utils import timezone

from kimo.core.crypto import SecretUnreadable
from kimo.core.scheduling.backoff import Backoff
from kimo.core.scheduling.controllers import enqueue_reconcile
from projects.webhooks import breaker, messages
from projects.webhooks.models import PING, Attempt, Delivery, Webhook, get_due_deliveries
from projects.webhooks.transport import WebhookTransport

BACKOFF = Backoff((10, 30, 2 * 60, 10 * 60, 3600, 6 * 3600, 17 * 3600), jitter=0.1)
MAX_IN_FLIGHT = 8
READ_AHEAD = 64
REFRESH_S = 0.5
# After this long the webhook goes to the back of the queue, however many deliveries are due.
TIME_SLICE_S = 20
ACTOR = "courier"


def send_due(webhook_id: str, stopping: threading.Event) -> None:
    """Send the webhook's due deliveries for a while, unless another thread has its lease."""
    due = get_due_deliveries().filter(webhook=webhook_id)
    if due.exists() and (webhook := Webhook.objects.get(pk=webhook_id)).take_lease():
        with webhook.renewing_lease():
            WebhookSender(webhook).run(stopping)
        if not stopping.is_set() and due.exists():
            enqueue_reconcile("delivery", webhook_id)


class WebhookSender:
    """Sends several deliveries at once to one webhook, whose lease the caller must hold."""

    def __init__(self, webhook: Webhook) -> None:
        self.webhook = webhook
        self.waiting: list[Delivery] = []
        self.read_at = 0.0
        self.in_flight: dict[str, Delivery] = {}
        """The key is the event's subject, whose next event waits so that first attempts arrive in order."""

    def run(self, stopping: threading.Event) -> None:
        """Send deliveries until none is due, TIME_SLICE_S has passed or the lease is lost."""
        ends_at = time.monotonic() + TIME_SLICE_S
        with WebhookTransport() as transport:
            while not stopping.is_set():
                found_work = time.monotonic() < ends_at and self._start_more(transport)
                if not (found_work or self.in_flight):
                    return
                self.webhook.check_lease()
                if self.in_flight and (attempts := transport.collect(timeout_s=REFRESH_S)):
                    record_attempts(*attempts)
                    for attempt in attempts:
                        del self.in_flight[attempt.delivery.event.subject]

    def _start_more(self, transport: WebhookTransport) -> bool:
        """Start as many due deliveries as there is room for, and return whether any was due."""
        if not self.waiting or time.monotonic() - self.read_at > REFRESH_S:
            in_flight_ids = [delivery.pk for delivery in self.in_flight.values()]
            due = get_due_deliveries().filter(webhook=self.webhook).exclude(pk__in=in_flight_ids)
            self.waiting = list(due.select_related("event", "webhook").order_by("due_at")[:READ_AHEAD])
            self.read_at = time.monotonic()
        due_now, self.waiting = self.waiting, []
        for delivery in due_now:
            if len(self.in_flight) < MAX_IN_FLIGHT and delivery.event.subject not in self.in_flight:
                self._start(delivery, transport)
            else:
                self.waiting.append(delivery)
        return bool(due_now)

    def _start(self, delivery: Delivery, transport: WebhookTransport) -> None:
        """Begin the delivery's request. Abandon it if the webhook may not get it or cannot sign it."""
        webhook, event = delivery.webhook, delivery.event
        if not (webhook.enabled or (event.type == PING and webhook.state == Webhook.State.DISABLED)):
            delivery.transition_to(Delivery.abandon, reason=f"Its webhook is {webhook.state}", actor=ACTOR)
            return
        if event.type != PING and not webhook.may_receive(event):
            delivery.transition_to(
                Delivery.abandon, reason="Its webhook's member may not see the event", actor=ACTOR
            )
            return
        attempt, body = Attempt(delivery=delivery, url=webhook.url), messages.build_body(event)
        try:
            attempt.request_headers = messages.build_headers(event.pk, body, webhook.signing_secrets)
        except SecretUnreadable as error:
            attempt.error = f"{error.message} Rotate the webhook's secret"
            record_attempts(attempt)
        else:
            self.in_flight[event.subject] = delivery
            transport.start(attempt, body)


@transaction.atomic
def record_attempts(*attempts: Attempt) -> None:
    """Save attempts for one webhook, update their deliveries, and run the circuit breaker.

    An attempt is discarded if another courier has already recorded one in its place.
    """
    saved = Attempt.objects.bulk_create([attempt for attempt in attempts if _update_delivery(attempt)])
    counted = [attempt.delivery for attempt in saved if attempt.delivery.is_counted]
    if ended := [delivery for delivery in counted if not delivery.is_transitional]:
        breaker.disable_if_failing(ended[0].webhook)


def _update_delivery(attempt: Attempt) -> bool:
    """Mark the attempt's delivery as succeeded or failed, or schedule a retry. Returns False on a race."""
    delivery, reason = attempt.delivery, str(attempt)
    earlier_attempts = delivery.attempt_count
    if attempt.succeeded:
        return delivery.transition_to(Delivery.succeed, reason=reason, actor=ACTOR)
    if earlier_attempts >= len(BACKOFF.delays_s) or delivery.event.type == PING:
        return delivery.transition_to(Delivery.fail, reason=reason, actor=ACTOR)
    due_at = timezone.now() + BACKOFF.delay(earlier_attempts)
    return delivery.update_if_current(attempt_count=earlier_attempts + 1, due_at=due_at, reason=reason)
