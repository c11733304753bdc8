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

from kimo.console import forms
from kimo.console.permissions import get_user_scope
from kimo.core.errors import Invalid
from kimo.core.login_codes import derive_code
from projects import lifecycle
from projects.models import ApiKey

KEY_LIFETIME = timedelta(days=30)


class ApprovalForm(forms.ConsoleForm):
    code = forms.TextField(label="The code in your terminal")
    member = forms.SelectField(label="Organization")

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
    form: Any = ApprovalForm(request.POST if request.method == "POST" else None)
    form.fields["member"].choices = [
        (pk, f"{each.organization}, as {each.role}") for pk, each in members.items()
    ]

    def create_key(code: str, member: str) -> ApiKey:
        if re.sub(r"\W", "", code).upper() != derive_code(digest).replace("-", ""):
            raise Invalid.field("code", "This is not the code that goes with this link.")
        key = ApiKey(name=f"kimo login on {machine or 'a machine'}", digest=digest, member=members[member])
        key.organization, key.expires_at = members[member].organization, timezone.now() + KEY_LIFETIME
        key.created_by = get_user_scope(request).actor
        lifecycle.save_key(key)
        return key

    context = {
        "title": "Log in the kimo command",
        "form": form,
        "machine": machine,
        "key": form.submit(create_key),
    }
    return render(
        request, "console/cli_login.html", admin.site.each_context(request) | context | {"members": members}
    )
