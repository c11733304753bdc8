"""The console's forms only collect input. The API's serializers validate it, so both reject the same."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from django import forms

from kimo.console.inputs import Choices, SelectField, TextField
from kimo.console.results import ActionResult
from kimo.core.api.errors import to_invalid
from kimo.core.api.fields import Input
from kimo.core.errors import KimoError
from projects.access import Scope
from projects.models import DEFAULT_PROJECT, Organization, Project
from projects.serializers import ReasonInput, RequiredReasonInput

EMPTY_VALUES: tuple[Any, ...] = ("", {}, [], None)


class ConsoleForm(forms.Form):
    """The form of an action on `instance`, for a user with `scope`.

    A field's name is that of the API's field. A dotted name, such as `quota.cpu`, stands for a nested one.
    """

    serializer_class: ClassVar[type[Input]] = Input
    is_partial: ClassVar[bool] = False
    advanced: ClassVar[Sequence[str]] = ()
    """The fields that most people leave alone, which are folded away under "More settings"."""
    submit_label = ""
    """The label of the form's button, if the action's own does not fit."""
    notes: Sequence[str] = ()
    """What the form has noticed in its input. They are shown on the next page."""

    def __init__(self, data: Any, scope: Scope, instance: Any = None) -> None:
        super().__init__(data)
        self.scope, self.instance = scope, instance
        self.prepare()

    def prepare(self) -> None:
        """Set the choices and the initial values that depend on the object or on the user."""

    def set_choices(self, field: str, choices: Choices) -> None:
        self.fields[field].choices = list(choices)  # type: ignore[attr-defined]

    def main_fields(self) -> list[forms.BoundField]:
        return [field for field in self if field.name not in self.advanced]

    def advanced_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in self.advanced if name in self.fields]

    def has_advanced_error(self) -> bool:
        return any(name in self.errors for name in self.advanced)

    def body(self) -> dict[str, Any]:
        """Return the cleaned data as the body of an API request, without the fields that were left empty."""
        return nest({name: value for name, value in self.cleaned_data.items() if value not in EMPTY_VALUES})

    def validate_body(self) -> dict[str, Any]:
        """Return the body as validated by the API's serializer, or raise Invalid."""
        serializer = self.serializer_class(data=self.body(), partial=self.is_partial)
        if not serializer.is_valid():
            raise to_invalid(serializer.errors)
        return dict(serializer.validated_data)

    def show_error(self, error: KimoError) -> None:
        """Add the error to the form: beside each field that it names, and otherwise at the top."""
        placed = list(self._place_messages(error))
        if placed and all(name for name, _ in placed):
            for name, message in placed:
                self.add_error(name, message)
        else:
            self.add_error(None, error.message)

    def _place_messages(self, error: KimoError) -> Iterator[tuple[str | None, str]]:
        """Yield each of the error's messages with the form's field that it is about, or with None."""
        for path, messages in (error.fields or {}).items():
            name = next((each for each in self.fields if f"{path}.".startswith(f"{each}.")), None)
            part = path.removeprefix(name or "").lstrip(".")
            for message in messages:
                yield name, f"{part}: {message}" if part else message


class SettingsForm(ConsoleForm):
    """Edits an object's settings, as a PATCH does. An empty field unsets a nullable one.

    Only the fields that the user changed are sent, so what someone else has changed meanwhile stays.
    """

    is_partial, submit_label = True, "Save"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial = {**self.stored_values(), **self.initial}
        for field in self.fields.values():
            field.show_hidden_initial = True

    def stored_values(self) -> dict[str, Any]:
        """Return the object's present settings as the API shows them."""
        fields = self.serializer_class().fields
        stored = {name: getattr(self.instance, name, None) for name in self.fields.keys() & fields.keys()}
        unset = self.initial.keys() | {name for name, value in stored.items() if value is None}
        return {name: fields[name].to_representation(stored[name]) for name in stored.keys() - unset}

    def body(self) -> dict[str, Any]:
        nullable = {name for name, field in self.serializer_class().fields.items() if field.allow_null}
        changed = {name: self.cleaned_data[name] for name in self.changed_data}
        return nest(
            {
                name: None if value == "" and (name in nullable or "." in name) else value
                for name, value in changed.items()
            }
        )


class ReasonForm(ConsoleForm):
    serializer_class = ReasonInput
    reason = TextField()


class RequiredReasonForm(ConsoleForm):
    serializer_class = RequiredReasonInput
    reason = TextField(required=True)


class CreateForm(ConsoleForm):
    """Creates an object in one organization, with the scope that an API key of that organization has.

    `prepare` is called only once the organization is known. Until then its lists of choices are empty.
    """

    is_in_an_organization = True
    submit_label = "Create"

    def __init__(self, data: Any, scope: Scope, organization: Organization | None) -> None:
        forms.Form.__init__(self, data)
        self.scope, self.instance = scope, None
        self.dependent_fields = [
            name for name, field in self.fields.items() if getattr(field, "choices", None) == []
        ]
        """The lists of choices that change with the organization."""
        if organization:
            self.organization = organization
        if organization or not self.is_in_an_organization:
            self.prepare()
        else:
            for name in self.dependent_fields:
                if isinstance(self.fields[name], SelectField):
                    self.set_choices(name, [("", "Choose an organization first")])

    def create(self, **body: Any) -> ActionResult:
        """Create the object from the validated fields, and return what to show next."""
        raise NotImplementedError

    def find_project(self, project_id: str) -> Project:
        return self.scope.get_project(project_id, own=True)


class CreateInProjectForm(CreateForm):
    """Creates an object in a project, which the user picks in the first field."""

    project = SelectField()

    def prepare(self) -> None:
        self.set_choices("project", project_choices(self.scope, self.organization))


def project_choices(scope: Scope, organization: Organization) -> list[tuple[str, str]]:
    """Return the id and name of each of the organization's projects in the scope, the default one first."""
    projects = scope.restrict(organization.projects.filter(delete_at=None)).order_by("name")
    return sorted(projects.values_list("pk", "name"), key=lambda project: project[1] != DEFAULT_PROJECT)


def nest(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values with each dotted name, such as `quota.cpu`, turned into a nested dictionary."""
    nested: dict[str, Any] = {}
    for name, value in values.items():
        outer, _, inner = name.partition(".")
        nested[outer] = nested.get(outer, {}) | {inner: value} if inner else value
    return nested
