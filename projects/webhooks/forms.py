"""The console's forms for webhooks."""

from collections.abc import Sequence
from typing import Any

from kimo.console import forms, inputs
from kimo.console.results import OneTimeSecret
from projects.models import Organization
from projects.webhooks import lifecycle, serializers
from projects.webhooks.models import Webhook

SECRET_ADVICE = "Each request to the webhook is signed with it."


class WebhookFields(forms.ConsoleForm):
    """The fields of a webhook, for making one and for editing it."""

    url = inputs.TextField("URL", required=True)
    description = inputs.TextField()
    project = inputs.SelectField("Events of", required=False)
    events = inputs.CheckboxesField(initial=["*"], help_text="An asterisk stands for any text.")

    def set_webhook_choices(self, organization: Organization, patterns: Sequence[str] = ()) -> None:
        """List the organization's projects, every type of event, and first the patterns already in use."""
        self.set_choices("project", [("", "All projects"), *forms.project_choices(self.scope, organization)])
        types = serializers.list_event_types()
        known = {"*", *types, *(f"{each.partition('.')[0]}.*" for each in types), "*.failed"}
        listed = [*patterns, *sorted(known.difference(patterns))]
        self.set_choices("events", [(each, "* (all events)" if each == "*" else each) for each in listed])


class NewWebhookForm(forms.CreateForm, WebhookFields):
    serializer_class = serializers.WebhookInput

    def prepare(self) -> None:
        self.set_webhook_choices(self.organization)

    def body(self) -> dict[str, Any]:
        return super().body() | {"events": self.cleaned_data["events"]}  # None ticked must not mean all.

    def create(self, **body: Any) -> OneTimeSecret:
        if "project" in body:
            body["project"] = self.find_project(body["project"])
        _, secret = lifecycle.create_webhook(self.organization, actor=self.scope.actor, **body)
        return OneTimeSecret("The webhook's secret", secret, SECRET_ADVICE)


class WebhookSettingsForm(forms.SettingsForm, WebhookFields):
    serializer_class = serializers.WebhookUpdate

    def prepare(self) -> None:
        self.set_webhook_choices(self.instance.organization, self.instance.events)
        self.initial = {"project": self.instance.project_id or ""}
        if (project := self.instance.project) and project.delete_at:  # Or a save would widen it to all.
            self.set_choices("project", [*self.fields["project"].choices, (project.pk, project.name)])  # type: ignore[attr-defined]


class RotateForm(forms.ConsoleForm):
    serializer_class = serializers.RotateInput
    overlap_s = inputs.TextField(
        "The old secret also signs for", initial="24h", help_text="Give 0 if the old one has leaked."
    )


class ReplayMissedForm(forms.ConsoleForm):
    serializer_class = serializers.ReplayMissedInput
    since = inputs.TextField(
        help_text="In UTC, as in 2030-01-31 18:00. Empty means what failed, or came while it was disabled."
    )


class ReplayEventForm(forms.ConsoleForm):
    serializer_class = serializers.ReplayInput
    webhook = inputs.SelectField("To", required=False)

    def prepare(self) -> None:
        enabled = Webhook.objects.filter(
            organization=self.instance.organization_id, state=Webhook.State.ENABLED
        )
        choices = enabled.order_by("url").values_list("pk", "url")
        self.set_choices("webhook", [("", "Each webhook that subscribes to it"), *choices])
