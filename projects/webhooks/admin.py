import json
from datetime import datetime
from typing import Any

from django.contrib import admin
from django.db.models import Exists, OuterRef, Q
from django.http import HttpRequest
from django.template.defaultfilters import pluralize
from django.template.loader import render_to_string

from kimo.console.actions import Action, MemberAction
from kimo.console.display import preformatted
from kimo.console.filters import OrganizationFilter, ProjectFilter, StateFilter, make_link_filter
from kimo.console.links import changelist_url
from kimo.console.model_admins import ConsoleAdmin, StateMachineAdmin
from kimo.console.results import Notice, OneTimeSecret
from projects.access import MinRole, Scope
from projects.models import Ownership
from projects.webhooks import forms, lifecycle, messages
from projects.webhooks.missed import find_missed
from projects.webhooks.models import Delivery, Event, Webhook

MAX_RECENT = 20
State = Webhook.State


def _is_live(webhook: Webhook) -> bool:
    return webhook.state != State.DELETED


def _render_deliveries(rows: Any, **filters: str) -> str:
    """Return an HTML table of the newest of these deliveries, and a link to the list with `filters`."""
    recent = rows.select_related("event", "webhook").order_by("-created_at")[:MAX_RECENT]
    everything = changelist_url(Delivery, **filters)
    return render_to_string("console/deliveries.html", {"deliveries": recent, "everything": everything})


@admin.register(Webhook)
class WebhookAdmin(StateMachineAdmin):
    icon, sidebar = "webhook", ("Integration", 20)
    about = "A webhook is a URL of yours to which Kimo sends the organization's events, signed."
    create_form = forms.NewWebhookForm
    seen_by = created_by = MinRole.MEMBER
    list_display = ["url", "organization", "state_label", "reason", "patterns", "created_at"]
    list_select_related = ["organization"]
    search_fields = ["url", "=id", "description", "events", "organization__name"]
    fields = [
        *("id", "url", "description", "organization", "project", "member", "patterns"),
        *("state_label", "reason", "recent_deliveries"),
    ]
    buttons = ["ping", "edit", "enable", "replay", "disable"]
    more_buttons = ["rotate", "remove"]
    sections = ["console/missed_events.html", "console/trace.html"]

    def problem_filter(self) -> Q:
        return Q(state=State.DISABLED)

    def page_context(self, request: HttpRequest, instance: Webhook) -> dict[str, Any]:
        """Return the oldest events that the webhook has missed, as far as the user may see them."""
        if instance.state == State.DELETED:
            return {}
        missed = self.reading_scope(request).restrict(find_missed(instance))
        return {"missed": missed[:MAX_RECENT], "missed_count": missed[: lifecycle.MAX_REPLAYED].count()}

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
        when=_is_live,
    ).calls(lifecycle.ping_webhook)

    @MemberAction(
        "Edit", "Pending retries go to a new URL too.", when=_is_live, form=forms.WebhookSettingsForm
    )
    def edit(self, webhook: Webhook, scope: Scope, **settings: Any) -> None:
        if settings.get("project"):
            in_organization = scope.in_organization(webhook.organization_id)
            settings["project"] = in_organization.get_project(settings["project"], own=True)
        lifecycle.update_webhook(webhook, actor=scope.actor, **settings)

    @MemberAction("Enable", "Kimo sends events again.", when=lambda webhook: webhook.state == State.DISABLED)
    def enable(self, webhook: Webhook, scope: Scope) -> Notice | None:
        lifecycle.enable_webhook(webhook, actor=scope.actor)
        if find_missed(webhook).exists():
            return Notice.warning('It has missed events, which are listed below. "Replay missed" sends them.')
        return None

    @MemberAction(
        "Replay missed",
        "Kimo sends the events that the webhook subscribes to and has not received, oldest first.",
        when=lambda webhook: webhook.enabled,
        form=forms.ReplayMissedForm,
    )
    def replay(self, webhook: Webhook, scope: Scope, since: datetime | None = None) -> Notice:
        if not (count := lifecycle.replay_missed(webhook, since, actor=scope.actor)):
            return Notice.warning(
                "Nothing was replayed, because the webhook has missed no event in that time."
            )
        if find_missed(webhook, since).exists():
            return Notice.warning(f"{count} events are on their way. More remain, so replay again.")
        return Notice(f"{count} event{pluralize(count, ' is,s are')} on the way.")

    @MemberAction("Rotate secret", "The webhook gets a new secret.", when=_is_live, form=forms.RotateForm)
    def rotate(self, webhook: Webhook, scope: Scope, overlap_s: float) -> OneTimeSecret:
        secret = lifecycle.rotate_secret(webhook, overlap_s=overlap_s)
        return OneTimeSecret("The webhook's new secret", secret, forms.SECRET_ADVICE)

    disable = MemberAction(
        "Disable", "Sending stops, and pending deliveries fail.", when=lambda w: w.enabled
    ).calls(lifecycle.disable_webhook)

    remove = MemberAction(
        "Delete", "Sending stops permanently, and its secret is erased.", when=_is_live, danger=True
    ).calls(lifecycle.delete_webhook)


@admin.register(Delivery)
class DeliveryAdmin(StateMachineAdmin):
    icon, sidebar = "outbox", ("Integration", 30)
    about = "A delivery is one event on its way to one webhook. There are none until there is a webhook."
    seen_by, organization_column = MinRole.MEMBER, "webhook__organization"
    list_display = ["event", "webhook", "state_label", "attempt_count", "reason", "created_at"]
    list_filter = [StateFilter, OrganizationFilter, make_link_filter("webhook"), make_link_filter("event")]
    list_select_related = ["event", "webhook"]
    search_fields = [
        "=id",
        "=event__id",
        "=event__subject",
        "event__type",
        "event__data__name",
        "webhook__url",
        "reason",
    ]
    made_from = "webhooks.Webhook"
    fields = ["id", "event", "webhook", "state_label", "reason", "due_at", "body", "attempt_log"]
    buttons = ["replay"]

    def body(self, delivery: Delivery) -> str:
        return preformatted(messages.build_body(delivery.event))

    @admin.display(description="Attempts")
    def attempt_log(self, delivery: Delivery) -> str:
        return render_to_string("console/attempts.html", {"attempts": delivery.attempts.all()})

    @MemberAction("Replay", "The webhook gets the event again.", when=lambda d: d.webhook.enabled)
    def replay(self, delivery: Delivery, scope: Scope) -> Delivery | Notice:
        queued = lifecycle.replay_event(delivery.event, delivery.webhook, actor=scope.actor)
        return (
            queued[0] if queued else Notice.warning("Nothing was sent: the webhook may not have this event.")
        )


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
    search_fields = ["=id", "=subject", "type", "data__name", "project__name", "organization__name"]
    fields = ["id", *list_display, "sequence", "contents", "recent_deliveries"]
    buttons = ["replay"]

    @admin.display(description="About")
    def subject_name(self, event: Event) -> str:
        return event.data.get("name") or event.subject

    @admin.display(description="Data")
    def contents(self, event: Event) -> str:
        return preformatted(json.dumps(event.data, indent=2, ensure_ascii=False, sort_keys=True))

    def recent_deliveries(self, event: Event) -> str:
        return _render_deliveries(event.deliveries, event=event.pk)

    @Action("Replay", "Kimo sends the event again.", by=MinRole.MEMBER, form=forms.ReplayEventForm)
    def replay(self, event: Event, scope: Scope, webhook: str = "") -> Notice:
        chosen = Webhook.objects.get(pk=webhook) if webhook else None
        if not (count := len(lifecycle.replay_event(event, chosen, actor=scope.actor))):
            return Notice.warning("Nothing was sent, because no enabled webhook subscribes to this event.")
        return Notice(f"It is on its way to {count} webhook{pluralize(count)}.")
