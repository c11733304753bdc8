"""What the console's pages share. They show state and offer actions; no form edits a state."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django import forms
from django.contrib import messages
from django.db.models import Model
from django.forms import Form
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.html import format_html
from unfold.admin import ModelAdmin
from unfold.decorators import action, display
from unfold.enums import ActionVariant
from unfold.widgets import UnfoldAdminTextInputWidget

from kimo.core import money
from kimo.core.durations import YEAR_S, parse_duration
from kimo.core.errors import KimoError
from kimo.core.machine import StateMachine

TRACE_LENGTH = 50
STATE_COLOURS = {
    **dict.fromkeys(
        ["active", "ready", "enabled", "Running", "succeeded", "running", "available", "attached"], "success"
    ),
    "paid": "success",
    **dict.fromkeys(
        [
            "starting",
            "building",
            "Pending",
            "Creating",
            "pending",
            "provisioning",
            "queued",
            "creating",
            "uploading",
            "snapshotting",
            "draft",
        ],
        "info",
    ),
    **dict.fromkeys(
        ["Unhealthy", "Expiring", "paused", "stopping", "cordoned", "draining", "finalized"], "warning"
    ),
    **dict.fromkeys(
        ["failed", "disabled", "Failed", "timed_out", "error", "unhealthy", "past_due"], "danger"
    ),
}


class DurationField(forms.CharField):
    """Seconds, from any spelling that the API takes."""

    widget = UnfoldAdminTextInputWidget

    def clean(self, value: Any) -> float:
        try:
            seconds = parse_duration(super().clean(value))
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None
        if not 0 <= seconds <= YEAR_S:
            raise forms.ValidationError("Must be from nothing to a year.")
        return seconds


class MoneyField(forms.DecimalField):
    widget = UnfoldAdminTextInputWidget

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_digits=money.DIGITS, decimal_places=money.PLACES, **kwargs)


def actor_of(request: HttpRequest) -> str:
    return f"user:{request.user.get_username()}"


def page_of(instance: Model) -> str:
    return reverse(f"admin:{instance._meta.app_label}_{instance._meta.model_name}_change", args=[instance.pk])


class ReadOnlyAdmin(ModelAdmin):
    """Objects change through lifecycle functions only, which `console_action` calls."""

    ordering = ["-created_at"]
    show_full_result_count = False

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def has_act_permission(self, request: HttpRequest, object_id: str | None = None) -> bool:
        return super().has_change_permission(request)

    def get_actions_detail(self, request: HttpRequest, object_id: str) -> list[Any]:
        """Only the buttons that make sense for the object as it is now."""
        offered = super().get_actions_detail(request, object_id)
        instance = self.get_object(request, object_id)
        return [each for each in offered if instance and each.method.applies(instance)]


class StateMachineAdmin(ReadOnlyAdmin):
    @display(description="State", ordering="state", label=STATE_COLOURS)
    def state_label(self, instance: StateMachine) -> str:
        return instance.state

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **kwargs: Any) -> Any:
        context["trace"] = list(kwargs["obj"].trace.reverse()[:TRACE_LENGTH])[::-1]
        return super().render_change_form(request, context, **kwargs)

    change_form_outer_after_template = "console/trace.html"


def console_action(
    label: str,
    question: str,
    *,
    when: Callable[[Any], bool],
    danger: bool = False,
    form: type[Form] | None = None,
    permission: str = "act",
) -> Callable[[Callable[..., str | None]], Any]:
    """A button on an object's page that asks first, then posts.

    The method gets the object, the actor and the form's fields. It may return where to go next.
    The admin's `has_<permission>_permission` says who may press it.
    """

    def decorate(perform: Callable[..., str | None]) -> Any:
        @wraps(perform)
        def view(admin: ReadOnlyAdmin, request: HttpRequest, answers: Form, object_id: str) -> HttpResponse:
            instance = get_object_or_404(admin.get_queryset(request), pk=object_id)
            fields = {name: value for name, value in answers.cleaned_data.items() if name[0] != "_"}
            destination = None
            try:
                destination = perform(admin, instance, actor_of(request), **fields)
            except KimoError as error:
                messages.error(request, error.message)
            return HttpResponse(headers={"HX-Redirect": destination or page_of(instance)})

        view.applies = when  # type: ignore[attr-defined]
        return action(
            description=label,
            url_path=perform.__name__,
            permissions=[permission],
            variant=ActionVariant.DANGER if danger else ActionVariant.DEFAULT,
            dialog={"title": label, "description": question, "form_class": form, "form_submit_text": label},
        )(view)

    return decorate


def link_to(table: str, object_id: str) -> str:
    """For an id that is kept without a foreign key."""
    if not object_id:
        return "-"
    address = reverse(f"admin:{table}_change", args=[object_id])
    return format_html('<a class="text-primary-600" href="{}">{}</a>', address, object_id)


def preformatted(text: str) -> str:
    return render_to_string("console/preformatted.html", {"text": text})
