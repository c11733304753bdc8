"""The page at which a person approves a `kimo login`.

The command makes the key's secret, and only its digest comes here, so the secret passes through no browser.
"""

import re
from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.core.exceptions import SuspiciousOperation
from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone

from kimo.console import forms, inputs, submissions
from kimo.console.labels import label_of
from kimo.console.results import Notice
from kimo.console.scopes import get_user_scope
from kimo.core.errors import Invalid
from kimo.core.login_codes import derive_code
from projects import lifecycle
from projects.models import ApiKey

KEY_LIFETIME = timedelta(days=30)


class ApprovalForm(forms.ConsoleForm):
    code = inputs.TextField("The code in your terminal", required=True)
    member = inputs.SelectField(label="Organization")

    def validate_body(self) -> dict[str, Any]:
        return self.cleaned_data


def approve(request: Any) -> HttpResponse:
    """Show the form, and once it has the right code, create the user's key that has the URL's digest."""
    digest, machine = request.GET.get("key", ""), re.sub(r"[^\w.-]", "", request.GET.get("machine", ""))[:64]
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise SuspiciousOperation
    memberships = request.user.memberships.filter(organization__deleted_at=None).select_related(
        "organization"
    )
    members = {each.pk: each for each in memberships.order_by("organization__name")}
    form: Any = ApprovalForm(request.POST if request.method == "POST" else None, get_user_scope(request))
    form.fields["member"].choices = [
        (pk, f"{label_of(request, each.organization)}, as {each.role}") for pk, each in members.items()
    ]

    def create_key(code: str, member: str) -> Notice:
        if re.sub(r"\W", "", code).upper() != derive_code(digest).replace("-", ""):
            raise Invalid.field("code", "This is not the code that goes with this link.")
        key = ApiKey(name=f"kimo login on {machine or 'a machine'}", digest=digest, member=members[member])
        key.organization, key.expires_at = members[member].organization, timezone.now() + KEY_LIFETIME
        key.created_by = get_user_scope(request).actor
        lifecycle.save_key(key)
        return Notice(f"You can go back to your terminal. Its key works until {key.expires_at:%Y-%m-%d}.")

    context = {
        "title": "Log in the kimo command",
        "form": form,
        "machine": machine,
        "outcome": submissions.submit_form(request, form, create_key, repeatable=True),
    }
    return render(
        request, "console/cli_login.html", admin.site.each_context(request) | context | {"members": members}
    )
