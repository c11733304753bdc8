"""Makes a form act once, however often the browser sends it: on a double click, a reload or a retry."""

import json
import secrets
from collections.abc import Callable
from datetime import timedelta

from django.contrib import messages
from django.http import HttpRequest
from django.utils import timezone

from kimo.console.forms import ConsoleForm
from kimo.console.results import ActionResult, FormOutcome, OneTimeSecret
from kimo.core import crypto
from kimo.core.db import once
from kimo.core.errors import KimoError

TOKEN_FIELD = "submission"
SECRET_SHOWN_AGAIN_FOR = timedelta(minutes=10)


def get_token(request: HttpRequest) -> str:
    """Return the token for a form's hidden field: the one that it was sent with, or else a new one."""
    return request.POST.get(TOKEN_FIELD) or secrets.token_urlsafe(16)


def submit_form(
    request: HttpRequest, form: ConsoleForm, perform: Callable[..., ActionResult], *, repeatable: bool = False
) -> FormOutcome | None:
    """Call `perform` with the form's validated fields and return the outcome, or None if there are errors.

    A KimoError becomes the form's errors, beside the fields that it names.
    """

    def submit() -> FormOutcome:
        outcome = FormOutcome.of(perform(**form.validate_body()))
        for note in form.notes:
            messages.info(request, note)
        return outcome

    if not form.is_valid():
        return None
    try:
        return submit() if repeatable else submit_once(request, submit)
    except KimoError as error:
        form.show_error(error)
    return None


def submit_once(request: HttpRequest, submit: Callable[[], FormOutcome], subject: str = "") -> FormOutcome:
    """Call `submit` unless this very form has been submitted with success, and return the first outcome.

    A form that is sent again with other values counts as a new one. `subject` tells apart the objects of
    one bulk action. An exception from `submit` undoes its work, and leaves the form free to be sent again.
    """
    if not request.POST.get(TOKEN_FIELD):
        return submit()
    return _to_outcome(once.run_once(_key(request, subject), submit))


def find_outcome(request: HttpRequest) -> FormOutcome | None:
    """Return the outcome that the posted form had when it was first submitted, or None if it is new."""
    first = once.find_result(_key(request)) if request.POST.get(TOKEN_FIELD) else None
    return _to_outcome(first) if first else None


def _key(request: HttpRequest, subject: str = "") -> str:
    """Return what identifies a submission: the login's secret, the form's URL, its token and its values."""
    values = sorted(each for each in request.POST.lists() if each[0] != "csrfmiddlewaretoken")
    return f"{request.session.session_key}\n{crypto.digest(json.dumps([request.path, subject, values]))}"


def _to_outcome(first: once.FirstResult) -> FormOutcome:
    """Return the stored outcome, without its secret if that is too old to be shown again."""
    url, message, level, secret = first.value
    if secret and first.created_at < timezone.now() - SECRET_SHOWN_AGAIN_FOR:
        return FormOutcome(url, "This was done already, and its secret is not shown again.", messages.WARNING)
    return FormOutcome(url, message, level, OneTimeSecret(*secret) if secret else None)
