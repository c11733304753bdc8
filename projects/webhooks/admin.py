import json
from typing import Any

from django.contrib import admin
from django.template.loader import render_to_string
from django.urls import reverse

from kimo.core.console import ReadOnlyAdmin, StateMachineAdmin, console_action, page_of, preformatted
from projects.webhooks import lifecycle, messages
from projects.webhooks.models import Delivery, Event, Webhook

RECENT = 20


def _deliveries(rows: Any, **whose: str) -> str:
    recent = rows.select_related("event", "webhook").order_by("-created_at")[:RECENT]
    everything = reverse("admin:webhooks_delivery_changelist", query=whose)
    return render_to_string("console/deliveries.html", {"deliveries": recent, "everything": everything})


@admin.register(Webhook)
class WebhookAdmin(StateMachineAdmin):
    list_display = ["url", "organization", "state_label", "reason", "patterns", "created_at"]
    list_filter = ["state"]
    list_select_related = ["organization"]
    search_fields = ["url", "=id", "description", "organization__name"]
    readonly_fields = fields = [
        *("id", "url", "description", "organization", "project", "patterns"),
        *("state_label", "reason", "recent_deliveries"),
    ]
    actions_detail = ["ping", "enable", "disable", "remove"]

    @admin.display(description="Events")
    def patterns(self, webhook: Webhook) -> str:
        return ", ".join(webhook.events)

    def recent_deliveries(self, webhook: Webhook) -> str:
        return _deliveries(webhook.deliveries, webhook=webhook.pk)

    @console_action("Ping", "It is sent one test event.", when=lambda w: w.state != Webhook.State.DELETED)
    def ping(self, webhook: Webhook, actor: str) -> str:
        return page_of(lifecycle.ping(webhook, actor=actor))

    @console_action(
        "Enable", "It is sent events from now on.", when=lambda w: w.state == Webhook.State.DISABLED
    )
    def enable(self, webhook: Webhook, actor: str) -> None:
        lifecycle.enable(webhook, actor=actor)

    @console_action(
        "Disable", "It is sent nothing more, and what is waiting fails.", when=lambda w: w.enabled
    )
    def disable(self, webhook: Webhook, actor: str) -> None:
        lifecycle.disable(webhook, actor=actor)

    @console_action(
        "Delete",
        "It is sent nothing more, for good.",
        when=lambda w: w.state != Webhook.State.DELETED,
        danger=True,
    )
    def remove(self, webhook: Webhook, actor: str) -> None:
        lifecycle.delete(webhook, actor=actor)


@admin.register(Delivery)
class DeliveryAdmin(StateMachineAdmin):
    list_display = ["id", "event", "webhook", "state_label", "attempt_count", "reason", "created_at"]
    list_filter = ["state"]
    list_select_related = ["event", "webhook"]
    search_fields = ["=id", "=event__id", "=event__subject"]
    readonly_fields = fields = [
        "id",
        "event",
        "webhook",
        "state_label",
        "reason",
        "due_at",
        "body",
        "each_attempt",
    ]
    actions_detail = ["replay"]

    def body(self, delivery: Delivery) -> str:
        return preformatted(messages.body(delivery.event))

    @admin.display(description="Attempts")
    def each_attempt(self, delivery: Delivery) -> str:
        return render_to_string("console/attempts.html", {"attempts": delivery.attempts.all()})

    @console_action("Replay", "Its event is sent to this webhook again.", when=lambda d: d.webhook.enabled)
    def replay(self, delivery: Delivery, actor: str) -> str:
        return page_of(lifecycle.replay(delivery.event, delivery.webhook, actor=actor)[0])


@admin.register(Event)
class EventAdmin(ReadOnlyAdmin):
    ordering = ["-sequence"]
    list_display = ["type", "about", "organization", "project", "created_at"]
    list_select_related = ["organization", "project"]
    search_fields = ["=id", "=subject", "type"]
    readonly_fields = fields = ["id", *list_display, "sequence", "contents", "recent_deliveries"]
    actions_detail = ["replay"]

    def about(self, event: Event) -> str:
        return event.data.get("name") or event.subject

    @admin.display(description="Data")
    def contents(self, event: Event) -> str:
        return preformatted(json.dumps(event.data, indent=2, ensure_ascii=False, sort_keys=True))

    def recent_deliveries(self, event: Event) -> str:
        return _deliveries(event.deliveries, event=event.pk)

    @console_action("Replay", "It is sent again to each webhook that wants it.", when=lambda event: True)
    def replay(self, event: Event, actor: str) -> None:
        lifecycle.replay(event, actor=actor)
