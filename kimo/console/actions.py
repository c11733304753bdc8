"""The console's buttons. Each calls a lifecycle function, with no more rights than the user's API key has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kimo.console.forms import ConsoleForm
from kimo.console.results import ActionResult
from projects.access import MinRole, Scope


@dataclass(frozen=True)
class Action:
    """Describes a button on an object's page. Decorate an admin's method with it, or use `calls`."""

    label: str
    question: str | Callable[[Any], str] = ""
    """What its dialog says will happen. Only a harmless action may go without, and then runs at once."""
    by: MinRole = MinRole.STAFF
    permission: str = ""
    """The Django permission that staff need. The default is the one to change the model."""
    when: Callable[[Any], bool] = lambda instance: True
    """Whether it applies to an object in its present state."""
    allows: Callable[[Any, Scope], bool] = lambda instance, scope: True
    """A further condition on who may use it for an object."""
    danger: bool = False
    """Whether it destroys data, or cuts somebody off."""
    form: type[ConsoleForm] = ConsoleForm
    submit_label: str = ""
    """The label of the dialog's button, if the action's own does not fit."""
    repeatable: bool = False
    """Whether it is safe to run twice. It then runs outside a transaction, and may call other services."""

    do_not_call_in_templates = True

    @property
    def is_instant(self) -> bool:
        """Return whether the action runs at once, without asking for confirmation."""
        return not (self.question or self.danger or self.form.base_fields)

    def question_for(self, instance: Any) -> str:
        """Return what the dialog says will happen to this object."""
        return self.question(instance) if callable(self.question) else self.question

    def __call__(self, perform: Callable[..., ActionResult]) -> "Button":
        """Return the button. `perform` is given the admin, the object, the user's scope and the fields."""
        return Button(self, perform)

    def calls(self, operation: Callable[..., ActionResult]) -> "Button":
        """Return a button that calls `operation(instance, actor=..., **form_fields)`."""

        def perform(admin: Any, instance: Any, scope: Scope, **fields: Any) -> ActionResult:
            result = operation(instance, actor=scope.actor, **fields)
            return None if result == instance else result

        return Button(self, perform)


@dataclass(frozen=True)
class Button:
    """An action together with the function that performs it."""

    action: Action
    perform: Callable[..., ActionResult]


@dataclass(frozen=True)
class OwnerAction(Action):
    """An action that the owners of the object's organization may use."""

    by: MinRole = MinRole.OWNER


@dataclass(frozen=True)
class MemberAction(Action):
    """An action that any member with access to the object's project may use."""

    by: MinRole = MinRole.PROJECT_MEMBER


@dataclass(frozen=True)
class UserAction(Action):
    """An action that anyone who can see the object may use."""

    by: MinRole = MinRole.USER
