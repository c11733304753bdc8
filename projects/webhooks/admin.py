import json
from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.template.loader import render_to_string

from kimo.console import forms
from kimo.console.actions import Action
from kimo.console.display import preformatted
from kimo.console.filters import OrganizationFilter, ProjectFilter, StateFilter, linked_by
from kimo.console.links import list_of
from kimo.console.model_admins import ConsoleAdmin, StateMachineAdmin
from kimo.console.permissions import Who
from projects.access import Scope
from projects.webhooks import lifecycle, messages
from projects.webhooks.models import Delivery, Event, Webhook
from projects.webhooks.serializers import WebhookInput

RECENT = 20


def _deliveries(rows: Any, **whose: str) -> str:
    recent = rows.select_related("event", "webhook").order_by("-created_at")[:RECENT]
    everything = list_of(Delivery, **whose)
    return render_to_string("console/deliveries.html", {"deliveries": recent, "everything": everything})


class NewWebhook(forms.Creation):
    shape = WebhookInput
    url = forms.Text(label="URL")
    events = forms.Text(initial="*", help_text="With spaces between them, as in: instance.* session.failed")
    description = forms.Text(required=False)

    def clean_events(self) -> list[str]:
        return self.cleaned_data["events"].replace(",", " ").split()

    def create(self, **body: Any) -> forms.Secret:
        _, secret = lifecycle.create(self.organization, actor=self.scope.actor, **body)
        return forms.Secret("The webhook's secret", secret, "Each request to the webhook is signed with it.")


@admin.register(Webhook)
class WebhookAdmin(StateMachineAdmin):
    icon, sidebar = "webhook", ("Integration", 20)
    about = "A webhook is an address of yours that is sent the organization's events, signed."
    creation = NewWebhook
    seen_by = created_by = Who.MEMBER
    list_display = ["url", "organization", "state_label", "reason", "patterns", "created_at"]
    list_filter = [StateFilter, OrganizationFilter]
    list_select_related = ["organization"]
    search_fields = ["url", "=id", "description", "organization__name"]
    readonly_fields = fields = [
        *("id", "url", "description", "organization", "project", "patterns"),
        *("state_label", "reason", "recent_deliveries"),
    ]
    actions_detail = ["ping", "enable", "disable", "remove"]

    def trouble(self) -> Q:
        return Q(state=Webhook.State.DISABLED)

    @admin.display(description="Events")
    def patterns(self, webhook: Webhook) -> str:
        return ", ".join(webhook.events)

    def recent_deliveries(self, webhook: Webhook) -> str:
        return _deliveries(webhook.deliveries, webhook=webhook.pk)

    @Action(
        "Ping", "It is sent one test event.", by=Who.MEMBER, when=lambda w: w.state != Webhook.State.DELETED
    )
    def ping(self, webhook: Webhook, scope: Scope) -> Delivery:
        return lifecycle.ping(webhook, actor=scope.actor)

    @Action(
        "Enable",
        "It is sent events from now on.",
        by=Who.MEMBER,
        when=lambda w: w.state == Webhook.State.DISABLED,
    )
    def enable(self, webhook: Webhook, scope: Scope) -> None:
        lifecycle.enable(webhook, actor=scope.actor)

    @Action(
        "Disable",
        "It is sent nothing more, and what is waiting fails.",
        by=Who.MEMBER,
        when=lambda w: w.enabled,
    )
    def disable(self, webhook: Webhook, scope: Scope) -> None:
        lifecycle.disable(webhook, actor=scope.actor)

    @Action(
        "Delete",
        "It is sent nothing more, for good.",
        by=Who.MEMBER,
        when=lambda w: w.state != Webhook.State.DELETED,
        danger=True,
    )
    def remove(self, webhook: Webhook, scope: Scope) -> None:
        lifecycle.delete(webhook, actor=scope.actor)


@admin.register(Delivery)
class DeliveryAdmin(StateMachineAdmin):
    icon, sidebar = "outbox", ("Integration", 30)
    about = "A delivery is one event on its way to one webhook. There are none until there is a webhook."
    seen_by, organization_column = Who.MEMBER, "webhook__organization"
    list_display = ["id", "event", "webhook", "state_label", "attempt_count", "reason", "created_at"]
    list_filter = [StateFilter, OrganizationFilter, linked_by("webhook"), linked_by("event")]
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

    @Action(
        "Replay", "Its event is sent to this webhook again.", by=Who.MEMBER, when=lambda d: d.webhook.enabled
    )
    def replay(self, delivery: Delivery, scope: Scope) -> Delivery:
        return lifecycle.replay(delivery.event, delivery.webhook, actor=scope.actor)[0]


@admin.register(Event)
class EventAdmin(ConsoleAdmin):
    icon, sidebar = "history", ("Integration", 10)
    about = "Every change of state is an event, and is kept for 30 days."
    seen_by = Who.MEMBER
    ordering = ["-sequence"]
    list_display = ["type", "subject_name", "organization", "project", "created_at"]
    list_filter = [OrganizationFilter, ProjectFilter, "created_at"]
    list_select_related = ["organization", "project"]
    search_fields = ["=id", "=subject", "type"]
    readonly_fields = fields = ["id", *list_display, "sequence", "contents", "recent_deliveries"]
    actions_detail = ["replay"]

    @admin.display(description="About")
    def subject_name(self, event: Event) -> str:
        return event.data.get("name") or event.subject

    @admin.display(description="Data")
    def contents(self, event: Event) -> str:
        return preformatted(json.dumps(event.data, indent=2, ensure_ascii=False, sort_keys=True))

    def recent_deliveries(self, event: Event) -> str:
        return _deliveries(event.deliveries, event=event.pk)

    @Action("Replay", "It is sent again to each webhook that wants it.", by=Who.MEMBER)
    def replay(self, event: Event, scope: Scope) -> None:
        lifecycle.replay(event, actor=scope.actor)
