"""What an action or a creation form returns, and what the console then shows."""

from typing import NamedTuple

from django.contrib import messages
from django.db.models import Model

from kimo.console.links import detail_url


class OneTimeSecret(NamedTuple):
    """A secret to show in the response itself. A Django message would be stored in the session."""

    title: str
    value: str
    advice: str


class Notice(NamedTuple):
    """A message for the next page, for when that page alone would not show what happened."""

    text: str
    level: int = messages.SUCCESS
    page: Model | str | None = None

    @classmethod
    def warning(cls, text: str, page: Model | str | None = None) -> "Notice":
        """Return a notice that says that nothing, or less than was asked, has been done."""
        return cls(text, messages.WARNING, page)


ActionResult = Model | OneTimeSecret | Notice | str | None
"""What to show next: an object's page, a secret, a message, a URL, or for None the page of origin."""


class FormOutcome(NamedTuple):
    """An action's result as plain data, which can be stored and shown again for a repeated request."""

    url: str = ""
    message: str = ""
    level: int = messages.SUCCESS
    secret: OneTimeSecret | None = None

    @classmethod
    def of(cls, result: ActionResult) -> "FormOutcome":
        """Return the outcome that shows this result."""
        if isinstance(result, OneTimeSecret):
            return cls(secret=result)
        if isinstance(result, Notice):
            return cls(cls.of(result.page).url, result.text, result.level)
        return cls(detail_url(result) if isinstance(result, Model) else result or "")
