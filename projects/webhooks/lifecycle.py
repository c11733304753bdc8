"""The operations on events and webhooks."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from kimo.core import crypto
from kimo.core.db import counters
from kimo.core.db.ids import new_id
from kimo.core.errors import InvalidTransition, QuotaExceeded
from kimo.core.scheduling.controllers import enqueue_reconcile
from projects.access import Grant, MinRole
from projects.models import Member, Organization
from projects.webhooks import messages
from projects.webhooks.missed import find_missed
from projects.webhooks.models import EVENT_RETENTION, PING, Delivery, Event, Webhook

MAX_WEBHOOKS = 20
MAX_REPLAYED = 1000
State = Webhook.State


def emit_event(type: str, subject: str, data: dict[str, Any], **columns: Any) -> Event:
    """Record an event and queue its deliveries. Call this in the transaction of the change it describes.

    `data` must have the id of the `organization`, and may have that of a `project`.
    """
    event = Event.objects.create(
        organization_id=data["organization"],
        project_id=data.get("project"),
        subject=subject,
        type=type,
        data={"id": subject, **data},
        **columns,
    )
    for webhook in _find_subscribers(event):
        _add_deliveries(webhook, [event], "Queued", "events")
    return event


@transaction.atomic
def create_webhook(organization: Organization, *, actor: str, **settings: Any) -> tuple[Webhook, str]:
    """Create a webhook, and return it with its secret. Raises QuotaExceeded if there are too many."""
    webhook = Webhook(id=new_id(Webhook.id_prefix), organization=organization, **settings)
    webhook.user = _find_member(webhook, actor)
    organization.raise_if_being_deleted()
    if not counters.increment(webhook.counter_name, MAX_WEBHOOKS):
        raise QuotaExceeded(f"An organization can have {MAX_WEBHOOKS} webhooks. Delete one first.")
    secret = messages.generate_secret()
    webhook.sealed_secret = crypto.seal(secret, webhook.pk)
    return webhook.save_new(reason="Created", actor=actor), secret


@transaction.atomic
def update_webhook(webhook: Webhook, *, actor: str, enabled: bool | None = None, **settings: Any) -> None:
    """Save the given columns, and enable or disable the webhook. Pending retries go to a new URL too."""
    if settings.get("url", webhook.url) != webhook.url:
        settings["user"] = _find_member(webhook, actor)

    def attempt() -> bool:
        _require_not_deleted(webhook)
        return not settings or webhook.update_if_current(**settings)

    webhook.retry_on_conflict(attempt)
    if enabled:
        enable_webhook(webhook, actor=actor)
    elif enabled is not None:
        disable_webhook(webhook, actor=actor)


@transaction.atomic
def enable_webhook(webhook: Webhook, *, actor: str) -> None:
    """Enable the webhook unless it is enabled. If its member has lost access, it becomes the actor's."""
    enable = partial(webhook.transition_to, Webhook.enable, reason="Enabled on request", actor=actor)
    webhook.retry_on_conflict(lambda: webhook.enabled or enable())
    if webhook.user_id and not webhook.user_scope.grants:
        webhook.update_if_current(user=_find_member(webhook, actor))


def disable_orphaned_webhooks(user: User, *, actor: str) -> None:
    """Disable the user's webhooks in each organization where they may no longer have one."""
    for webhook in Webhook.objects.filter(user=user, state=State.ENABLED):
        if not webhook.user_scope.grants:
            disable_webhook(webhook, actor=actor, reason=f"{user}, who chose its URL, has lost access")


@transaction.atomic
def disable_webhook(webhook: Webhook, *, actor: str, reason: str = "Disabled on request") -> None:
    """Disable the webhook unless it is disabled already, and have its pending deliveries failed."""
    disable = partial(webhook.transition_to, Webhook.disable, reason=reason, actor=actor)
    webhook.retry_on_conflict(lambda: webhook.state == State.DISABLED or disable())
    make_pending_due(webhook)


@transaction.atomic
def delete_webhook(webhook: Webhook, *, actor: str) -> None:
    """Mark the webhook as deleted, erase its secrets, and have its pending deliveries failed."""
    webhook.transition_with_retry(Webhook.remove, reason="Deleted on request", actor=actor)
    make_pending_due(webhook)


def make_pending_due(webhook: Webhook) -> None:
    """Make the webhook's pending deliveries due now, for the courier to send or, if it is off, to fail."""
    pending = webhook.deliveries.filter(state=Delivery.State.PENDING, due_at__gt=timezone.now())
    unlocked = pending.select_for_update(skip_locked=True, no_key=True)
    Delivery.objects.filter(pk__in=unlocked.values("pk")).update(due_at=timezone.now())


def rotate_secret(webhook: Webhook, overlap_s: float) -> str:
    """Replace the secret and return the new one. For `overlap_s`, the old one signs requests too."""
    secret = messages.generate_secret()

    def attempt() -> bool:
        _require_not_deleted(webhook)
        return webhook.update_if_current(
            Q(sealed_secret=webhook.sealed_secret),
            sealed_secret=crypto.seal(secret, webhook.pk),
            sealed_old_secret=webhook.sealed_secret,
            old_secret_until=timezone.now() + timedelta(seconds=overlap_s),
        )

    webhook.retry_on_conflict(attempt)
    return secret


@transaction.atomic
def ping_webhook(webhook: Webhook, *, actor: str) -> Delivery:
    """Queue a test event, even to a disabled webhook. It gets one attempt, which the breaker ignores."""
    _require_not_deleted(webhook)
    event = emit_event(PING, webhook.pk, webhook.event_data())
    return _add_deliveries(webhook, [event], "Pinged", actor)[0]


@transaction.atomic
def replay_event(event: Event, webhook: Webhook | None = None, *, actor: str) -> list[Delivery]:
    """Queue the event again for `webhook`, or else for each subscriber, and return those deliveries.

    A delivery of the event that is still pending is made due now, in place of a new one, so that the event
    is sent once. The list is empty if no enabled webhook subscribes to the event.

    Raises InvalidTransition if the event is too old, or the given webhook is not enabled.
    """
    if timezone.now() - event.created_at > EVENT_RETENTION:
        raise InvalidTransition(f"An event can be replayed for {EVENT_RETENTION.days} days.")
    if webhook:
        _require_enabled(webhook)
    targets = [webhook] if webhook else _find_subscribers(event)
    return [_replay_to(each, event, actor) for each in sorted(targets, key=lambda each: each.pk)]


@transaction.atomic
def replay_missed(webhook: Webhook, since: datetime | None = None, *, actor: str) -> int:
    """Queue the oldest MAX_REPLAYED events of `find_missed`, and return how many were queued.

    Pending retries become due now. Raises InvalidTransition unless the webhook is enabled.
    """
    _require_enabled(webhook)
    _lock_replays(webhook)
    make_pending_due(webhook)
    events = find_missed(webhook, since).only("type").order_by("sequence")[:MAX_REPLAYED]
    return len(_add_deliveries(webhook, events, "Replayed", actor))


def _replay_to(webhook: Webhook, event: Event, actor: str) -> Delivery:
    """Return the event's pending delivery to the webhook, made due now, or else a new delivery."""
    _lock_replays(webhook)
    pending = event.deliveries.filter(webhook=webhook, state=Delivery.State.PENDING)
    if not (delivery := pending.select_for_update(no_key=True).first()):
        return _add_deliveries(webhook, [event], "Replayed", actor)[0]
    if delivery.due_at and delivery.due_at > timezone.now():
        delivery.update_if_current(due_at=timezone.now())
    enqueue_reconcile("delivery", webhook.pk)
    return delivery


def _lock_replays(webhook: Webhook) -> None:
    """Wait for any other replay to the webhook to commit, so that two do not queue the same event."""
    counters.lock(f"replays/{webhook.pk}")


def _find_subscribers(event: Event) -> list[Webhook]:
    enabled = Webhook.objects.filter(organization=event.organization_id, state=State.ENABLED)
    return [webhook for webhook in enabled if webhook.subscribes_to(event) and webhook.may_receive(event)]


def _add_deliveries(webhook: Webhook, events: Iterable[Event], reason: str, actor: str) -> list[Delivery]:
    """Create and return a pending delivery of each event to the webhook, and wake the courier."""
    unsaved = (Delivery(webhook=webhook, event=event, is_counted=event.type != PING) for event in events)
    deliveries = [delivery.save_new(reason=reason, actor=actor) for delivery in unsaved]
    if webhook.leased_until <= timezone.now():  # Otherwise the lease's holder or the tick finds them.
        enqueue_reconcile("delivery", webhook.pk)
    return deliveries


def _find_member(webhook: Webhook, actor: str) -> User | None:
    """Return the member of the webhook's organization who is the actor or has that key, or None."""
    kind, _, name = actor.partition(":")
    members = Member.objects.filter(
        organization=webhook.organization_id, **{"keys" if kind == "key" else "user__username": name}
    )
    return (
        member.user
        if (member := members.first()) and Grant.for_member(member).level >= MinRole.MEMBER
        else None
    )


def _require_not_deleted(webhook: Webhook) -> None:
    if webhook.state == State.DELETED:
        raise InvalidTransition("This webhook has been deleted.")


def _require_enabled(webhook: Webhook) -> None:
    _require_not_deleted(webhook)
    if not webhook.enabled:
        raise InvalidTransition("This webhook is disabled. Enable it first.")
