"""What can be done to events and webhooks."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from django.db import transaction
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from kimo.core import crypto
from kimo.core.db import counters
from kimo.core.db.ids import new_id
from kimo.core.errors import InvalidTransition, QuotaExceeded
from kimo.core.scheduling.controllers import enqueue_reconcile
from projects.models import Organization
from projects.webhooks import messages
from projects.webhooks.models import KEPT_FOR, PING, Delivery, Event, Webhook

MAX_WEBHOOKS = 20
MOST_REPLAYED = 1000
OVERLAP_S = 24 * 3600.0
State = Webhook.State


def emit(type: str, subject: str, data: dict[str, Any], *, at: datetime | None = None) -> Event:
    """Call it in the transaction of what happened. `data` names the `organization`, and any `project`."""
    event = Event.objects.create(
        organization_id=data["organization"],
        project_id=data.get("project"),
        subject=subject,
        type=type,
        data={"id": subject, **data},
        created_at=at or timezone.now(),
    )
    for webhook in _listeners(event):
        _deliver(webhook, [event], "Queued", "events")
    return event


@transaction.atomic
def create(organization: Organization, *, actor: str, **settings: Any) -> tuple[Webhook, str]:
    """Returns it with its secret, which is not shown again."""
    webhook = Webhook(id=new_id(Webhook.id_prefix), organization=organization, **settings)
    if not counters.increment(webhook.counter, MAX_WEBHOOKS):
        raise QuotaExceeded(f"An organization can have {MAX_WEBHOOKS} webhooks. Delete one first.")
    secret = messages.new_secret()
    webhook.sealed_secret = crypto.seal(secret, webhook.pk)
    return webhook.save_new(reason="Created", actor=actor), secret


@transaction.atomic
def update(webhook: Webhook, *, actor: str, enabled: bool | None = None, **settings: Any) -> None:
    """A new URL also counts for what is waiting to be retried."""

    def attempt() -> bool:
        _refuse_deleted(webhook)
        return not settings or webhook.update_if_current(**settings)

    webhook.retry_on_conflict(attempt)
    if enabled is not None:
        (enable if enabled else disable)(webhook, actor=actor)


def enable(webhook: Webhook, *, actor: str) -> None:
    webhook.retry_on_conflict(
        lambda: (
            webhook.enabled or webhook.transition_to(Webhook.enable, reason="Enabled on request", actor=actor)
        )
    )


@transaction.atomic
def disable(webhook: Webhook, *, actor: str) -> None:
    webhook.retry_on_conflict(
        lambda: (
            webhook.state == State.DISABLED
            or webhook.transition_to(Webhook.disable, reason="Disabled on request", actor=actor)
        )
    )
    hurry_pending(webhook)


@transaction.atomic
def delete(webhook: Webhook, *, actor: str) -> None:
    webhook.retry_on_conflict(
        lambda: webhook.transition_to(Webhook.remove, reason="Deleted on request", actor=actor)
    )
    hurry_pending(webhook)


def hurry_pending(webhook: Webhook) -> None:
    """Make each due now. The courier then sends it, or fails it if the webhook is off."""
    pending = webhook.deliveries.filter(state=Delivery.State.PENDING, due_at__gt=timezone.now())
    unlocked = pending.select_for_update(skip_locked=True, no_key=True)
    Delivery.objects.filter(pk__in=unlocked.values("pk")).update(due_at=timezone.now())


def rotate(webhook: Webhook, overlap_s: float = OVERLAP_S) -> str:
    """Returns the new secret. Until the overlap ends, each request is signed with the old one too."""
    secret = messages.new_secret()

    def attempt() -> bool:
        _refuse_deleted(webhook)
        return webhook.update_if_current(
            Q(sealed_secret=webhook.sealed_secret),
            sealed_secret=crypto.seal(secret, webhook.pk),
            sealed_old_secret=webhook.sealed_secret,
            old_secret_until=timezone.now() + timedelta(seconds=overlap_s),
        )

    webhook.retry_on_conflict(attempt)
    return secret


@transaction.atomic
def ping(webhook: Webhook, *, actor: str) -> Delivery:
    """One attempt, even while it is disabled, that counts neither for it nor against it."""
    _refuse_deleted(webhook)
    event = emit(PING, webhook.pk, webhook.event_data())
    return _deliver(webhook, [event], "Pinged", actor)[0]


@transaction.atomic
def replay(event: Event, webhook: Webhook | None = None, *, actor: str) -> list[Delivery]:
    """To that webhook, or to each that wants the event now."""
    if timezone.now() - event.created_at > KEPT_FOR:
        raise InvalidTransition(f"An event can be replayed for {KEPT_FOR.days} days.")
    if webhook:
        _refuse_disabled(webhook)
    targets = [webhook] if webhook else _listeners(event)
    return [delivery for each in targets for delivery in _deliver(each, [event], "Replayed", actor)]


@transaction.atomic
def replay_missed(webhook: Webhook, since: datetime, *, actor: str) -> tuple[int, bool]:
    """What it wants but has not had, oldest first. Returns how many, and whether more remain."""
    _refuse_disabled(webhook)
    hurry_pending(webhook)
    had = webhook.deliveries.filter(event=OuterRef("pk")).exclude(state=Delivery.State.FAILED)
    events = Event.objects.filter(
        ~Exists(had),
        organization=webhook.organization_id,
        created_at__gte=max(since, timezone.now() - KEPT_FOR),
    )
    wanted = filter(webhook.wants, events.only("project", "subject", "type").order_by("sequence").iterator())
    missed = list(islice(wanted, MOST_REPLAYED + 1))
    return len(_deliver(webhook, missed[:MOST_REPLAYED], "Replayed", actor)), len(missed) > MOST_REPLAYED


def _listeners(event: Event) -> list[Webhook]:
    enabled = Webhook.objects.filter(organization=event.organization_id, state=State.ENABLED)
    return [webhook for webhook in enabled if webhook.wants(event)]


def _deliver(webhook: Webhook, events: Iterable[Event], reason: str, actor: str) -> list[Delivery]:
    made = [
        Delivery(webhook=webhook, event=event, counts=event.type != PING).save_new(reason=reason, actor=actor)
        for event in events
    ]
    if not webhook.leased_until:  # Otherwise its courier finds them, or else the tick.
        enqueue_reconcile("delivery", webhook.pk)
    return made


def _refuse_deleted(webhook: Webhook) -> None:
    if webhook.state == State.DELETED:
        raise InvalidTransition("This webhook has been deleted.")


def _refuse_disabled(webhook: Webhook) -> None:
    _refuse_deleted(webhook)
    if not webhook.enabled:
        raise InvalidTransition("This webhook is disabled. Enable it first.")
