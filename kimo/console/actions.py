"""The console's buttons. Each calls a lifecycle function, with no more rights than the user's API key has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.http import HttpRequest, HttpResponse
from unfold.decorators import action
from unfold.enums import ActionVariant

from kimo.console.forms import ActionResult, ConsoleForm
from projects.access import MinRole, Scope


@dataclass(frozen=True)
class Action:
    """A button on an object's page, with a dialog. Decorate an admin's method with it, or use `calls`."""

    label: str
    question: str = ""
    """The question that asks for confirmation. Only a harmless action may go without one."""
    by: MinRole = MinRole.STAFF
    permission: str = ""
    """The Django permission that staff need. The default is the one to change the model."""
    when: Callable[[Any], bool] = lambda instance: True
    allows: Callable[[Any, Scope], bool] = lambda instance, scope: True
    """A further condition on who may use it for an object."""
    danger: bool = False
    form: type[ConsoleForm] = ConsoleForm

    do_not_call_in_templates = True

    @property
    def is_instant(self) -> bool:
        """Return whether the action runs at once, without asking for confirmation."""
        return not (self.question or self.danger)

    def __call__(self, perform: Callable[..., ActionResult]) -> Any:
        """Return the Unfold action. `perform` is given the object, the user's scope and the form's fields."""

        def view(admin: Any, request: HttpRequest, object_id: str) -> HttpResponse:
            return admin.action_view(request, object_id, self, perform)

        variant = ActionVariant.DANGER if self.danger else ActionVariant.DEFAULT
        button = action(description=self.label, variant=variant)(view)
        button.dialog, button.action, button.perform = True, self, perform
        return button

    def calls(self, operation: Callable[..., ActionResult]) -> Any:
        """Return the Unfold action that calls `operation(instance, actor=..., **form_fields)`."""

        def perform(admin: Any, instance: Any, scope: Scope, **fields: Any) -> ActionResult:
            return operation(instance, actor=scope.actor, **fields)

        return self(perform)


@dataclass(frozen=True)
class MemberAction(Action):
    """An action that any member with access to the object's project may use."""

    by: MinRole = MinRole.PROJECT_MEMBER


@dataclass(frozen=True)
class UserAction(Action):
    """An action that anyone who can see the object may use."""

    by: MinRole = MinRole.USER
