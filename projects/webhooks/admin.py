import json
from typing import Any

from django.contrib import admin
from django.db.models import Exists, OuterRef, Q
from django.template.loader import render_to_string

from kimo.console import forms
from kimo.console.actions import Action, MemberAction
from kimo.console.display import preformatted
from kimo.console.filters import OrganizationFilter, ProjectFilter, StateFilter, make_link_filter
from kimo.console.links import changelist_url
from kimo.console.model_admins import ConsoleAdmin, StateMachineAdmin
from projects.access import MinRole, Scope
from projects.models import Ownership
from projects.webhooks import lifecycle, messages
from projects.webhooks.models import Delivery, Event, Webhook
from projects.webhooks.serializers import WebhookInput

MAX_RECENT = 20
State = Webhook.State


def _render_deliveries(rows: Any, **filters: str) -> str:
    """Return an HTML table of the newest of these deliveries, and a link to the list with `filters`."""
    recent = rows.select_related("event", "webhook").order_by("-created_at")[:MAX_RECENT]
    everything = changelist_url(Delivery, **filters)
    return render_to_string("console/deliveries.html", {"deliveries": recent, "everything": everything})


class NewWebhookForm(forms.CreateForm):
    serializer_class = WebhookInput
    url = forms.TextField(label="URL")
    events = forms.TextField(
        initial="*", help_text="With spaces between them, as in: instance.* session.failed"
    )
    description = forms.TextField(required=False)

    def clean_events(self) -> list[str]:
        return self.cleaned_data["events"].replace(",", " ").split()

    def create(self, **body: Any) -> forms.OneTimeSecret:
        _, secret = lifecycle.create_webhook(self.organization, actor=self.scope.actor, **body)
        return forms.OneTimeSecret(
            "The webhook's secret", secret, "Each request to the webhook is signed with it."
        )


@admin.register(Webhook)
class WebhookAdmin(StateMachineAdmin):
    icon, sidebar = "webhook", ("Integration", 20)
    about = "A webhook is a URL of yours to which Kimo sends the organization's events, signed."
    create_form = NewWebhookForm
    seen_by = created_by = MinRole.MEMBER
    list_display = ["url", "organization", "state_label", "reason", "patterns", "created_at"]
    list_select_related = ["organization"]
    search_fields = ["url", "=id", "description", "organization__name"]
    fields = [
        *("id", "url", "description", "organization", "project", "member", "patterns"),
        *("state_label", "reason", "recent_deliveries"),
    ]
    actions_detail = ["ping", "enable", "disable", "remove"]

    def problem_filter(self) -> Q:
        return Q(state=State.DISABLED)

    @admin.display(description="Events")
    def patterns(self, webhook: Webhook) -> str:
        return ", ".join(webhook.events)

    def member(self, webhook: Webhook) -> str:
        return f"{webhook.user}. It stops if they leave" if webhook.user else "None"

    def recent_deliveries(self, webhook: Webhook) -> str:
        """Return the newest deliveries, except those about personal workloads, which few members see."""
        shared = webhook.deliveries.exclude(
            Exists(Ownership.objects.filter(pk=OuterRef("event__workload_id")))
        )
        return _render_deliveries(shared, webhook=webhook.pk)

    ping = MemberAction(
        "Ping",
        "Kimo sends one test event.",
        when=lambda w: w.state != State.DELETED,
    ).calls(lifecycle.ping_webhook)

    enable = MemberAction(
        "Enable", "Kimo sends events again.", when=lambda w: w.state == State.DISABLED
    ).calls(lifecycle.enable_webhook)

    disable = MemberAction(
        "Disable", "Sending stops, and pending deliveries fail.", when=lambda w: w.enabled
    ).calls(lifecycle.disable_webhook)

    remove = MemberAction(
        "Delete", "Sending stops permanently.", when=lambda w: w.state != State.DELETED, danger=True
    ).calls(lifecycle.delete_webhook)


@admin.register(Delivery)
class DeliveryAdmin(StateMachineAdmin):
    icon, sidebar = "outbox", ("Integration", 30)
    about = "A delivery is one event on its way to one webhook. There are none until there is a webhook."
    seen_by, organization_column = MinRole.MEMBER, "webhook__organization"
    list_display = ["id", "event", "webhook", "state_label", "attempt_count", "reason", "created_at"]
    list_filter = [StateFilter, OrganizationFilter, make_link_filter("webhook"), make_link_filter("event")]
    list_select_related = ["event", "webhook"]
    search_fields = ["=id", "=event__id", "=event__subject"]
    fields = ["id", "event", "webhook", "state_label", "reason", "due_at", "body", "attempt_log"]
    actions_detail = ["replay"]

    def body(self, delivery: Delivery) -> str:
        return preformatted(messages.build_body(delivery.event))

    @admin.display(description="Attempts")
    def attempt_log(self, delivery: Delivery) -> str:
        return render_to_string("console/attempts.html", {"attempts": delivery.attempts.all()})

    @MemberAction("Replay", "The webhook gets the event again.", when=lambda d: d.webhook.enabled)
    def replay(self, delivery: Delivery, scope: Scope) -> Delivery:
        return lifecycle.replay_event(delivery.event, delivery.webhook, actor=scope.actor)[0]


@admin.register(Event)
class EventAdmin(ConsoleAdmin):
    icon, sidebar = "history", ("Integration", 10)
    about = (
        "Every change of state is an event, and is kept for 30 days. "
        "Audit events say who did what, and are kept for 400."
    )
    seen_by = MinRole.PROJECT_MEMBER
    fields_seen_by = {"recent_deliveries": MinRole.MEMBER}
    ordering = ["-sequence"]
    list_display = ["type", "subject_name", "organization", "project", "created_at"]
    list_filter = [OrganizationFilter, ProjectFilter, "is_audit", "created_at"]
    list_select_related = ["organization", "project"]
    search_fields = ["=id", "=subject", "type"]
    fields = ["id", *list_display, "sequence", "contents", "recent_deliveries"]
    actions_detail = ["replay"]

    @admin.display(description="About")
    def subject_name(self, event: Event) -> str:
        return event.data.get("name") or event.subject

    @admin.display(description="Data")
    def contents(self, event: Event) -> str:
        return preformatted(json.dumps(event.data, indent=2, ensure_ascii=False, sort_keys=True))

    def recent_deliveries(self, event: Event) -> str:
        return _render_deliveries(event.deliveries, event=event.pk)

    @Action("Replay", "Kimo sends the event again to each webhook that subscribes to it.", by=MinRole.MEMBER)
    def replay(self, event: Event, scope: Scope) -> None:
        lifecycle.replay_event(event, actor=scope.actor)
