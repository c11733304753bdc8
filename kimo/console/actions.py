"""Buttons. Each calls a lifecycle function, and none is offered to someone whose API key could not do it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.http import HttpRequest, HttpResponse
from unfold.decorators import action
from unfold.enums import ActionVariant

from kimo.console.forms import Form, Outcome
from kimo.console.permissions import Who


@dataclass(frozen=True)
class Action:
    label: str
    question: str = ""
    """What it asks before it acts. Only what does no harm may go without."""
    by: Who = Who.STAFF
    permission: str = ""
    """Django's, that staff need for it. Unless given, the one to change the model."""
    when: Callable[[Any], bool] = lambda instance: True
    danger: bool = False
    form: type[Form] = Form

    do_not_call_in_templates = True

    @property
    def is_instant(self) -> bool:
        return not (self.question or self.danger)

    def __call__(self, perform: Callable[..., Outcome]) -> Any:
        """Decorates a method of an admin, which gets the object, the person's scope and the form's fields."""

        def view(admin: Any, request: HttpRequest, object_id: str) -> HttpResponse:
            return admin.action_view(request, object_id, perform.__name__)

        variant = ActionVariant.DANGER if self.danger else ActionVariant.DEFAULT
        button = action(description=self.label, url_path=perform.__name__, variant=variant)(view)
        button.dialog, button.action, button.perform = True, self, perform
        return button
