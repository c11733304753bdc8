"""The console's forms only collect input. The API's serializers validate it, so both reject the same."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from django import forms
from django.db.models import Model
from unfold import widgets

from kimo.core.api.errors import to_invalid
from kimo.core.api.fields import Input
from kimo.core.errors import KimoError
from projects.access import Scope
from projects.models import DEFAULT_PROJECT, Organization, Project
from projects.serializers import ReasonInput, RequiredReasonInput


class OneTimeSecret(NamedTuple):
    """A secret to show once, in the response itself. A Django message would be stored in the session."""

    title: str
    value: str
    advice: str


ActionResult = Model | OneTimeSecret | str | None
"""What to show after an action: an object's page, a secret, a URL, or for None the page of origin."""


class TextField(forms.CharField):
    widget = widgets.UnfoldAdminTextInputWidget


class TextareaField(forms.CharField):
    def __init__(self, *, rows: int = 3, **kwargs: Any) -> None:
        attributes = {"rows": rows, "class": "kimo-code", "spellcheck": "false"}
        super().__init__(widget=widgets.UnfoldAdminTextareaWidget(attributes), **kwargs)


class EnvLinesField(TextareaField):
    """A text area of NAME=value lines, which cleans to a dictionary."""

    def __init__(self, help_text: str = "", **kwargs: Any) -> None:
        super().__init__(required=False, help_text=f"NAME=value, one on each line. {help_text}", **kwargs)

    def clean(self, value: Any) -> dict[str, str]:
        variables = {}
        for number, line in enumerate(super().clean(value).split("\n"), 1):
            name, equals, text = line.removesuffix("\r").partition("=")
            if equals:
                variables[name.strip()] = text
            elif line.strip():
                raise forms.ValidationError(f"Line {number} is not of the form NAME=value.")
        return variables


class SelectField(forms.ChoiceField):
    widget = widgets.UnfoldAdminSelectWidget


class SwitchField(forms.BooleanField):
    widget = widgets.UnfoldBooleanSwitchWidget

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(required=False, **kwargs)


class ConsoleForm(forms.Form):
    serializer_class: ClassVar[type[Input]] = Input
    is_partial: ClassVar[bool] = False

    @classmethod
    def initial_for(cls, instance: Model) -> dict[str, Any]:
        """Return the form's initial values for an action on this object."""
        return {}

    def body(self) -> dict[str, Any]:
        """Return the cleaned data as the body of an API request, without the fields that were left empty."""
        return {name: value for name, value in self.cleaned_data.items() if value not in ("", {})}

    def submit(self, perform: Callable[..., ActionResult]) -> ActionResult:
        """Call `perform` with the validated fields and return its result, or None if the form has errors.

        A KimoError becomes the form's errors, beside the fields that it names.
        """
        if not self.is_valid():
            return None
        try:
            return perform(**self.validate_body())
        except KimoError as error:
            if error.fields and error.fields.keys() <= self.fields.keys():
                self.add_error(None, forms.ValidationError(dict(error.fields)))
            else:
                self.add_error(None, error.message)
        return None

    def validate_body(self) -> dict[str, Any]:
        """Return the body as validated by the API's serializer, or raise Invalid."""
        serializer = self.serializer_class(data=self.body(), partial=self.is_partial)
        if not serializer.is_valid():
            raise to_invalid(serializer.errors)
        return dict(serializer.validated_data)


class SettingsForm(ConsoleForm):
    """Edits some of an object's settings, as a PATCH does. An empty field unsets a nullable one."""

    is_partial = True

    @classmethod
    def initial_for(cls, instance: Model) -> dict[str, Any]:
        fields = cls.serializer_class().fields
        stored = {name: getattr(instance, name) for name in cls.base_fields}
        return {
            name: fields[name].to_representation(value) for name, value in stored.items() if value is not None
        }

    def body(self) -> dict[str, Any]:
        fields = self.serializer_class().fields
        return {
            name: None if value == "" and fields[name].allow_null else value
            for name, value in self.cleaned_data.items()
        }


class ReasonForm(ConsoleForm):
    serializer_class = ReasonInput
    reason = TextField(required=False)


class RequiredReasonForm(ConsoleForm):
    serializer_class = RequiredReasonInput
    reason = TextField()


class CreateForm(ConsoleForm):
    """Creates an object in one organization, with the scope that an API key of that organization has."""

    is_in_an_organization = True

    def __init__(self, data: Any, scope: Scope, organization: Organization) -> None:
        super().__init__(data)
        self.scope, self.organization = scope, organization

    def create(self, **body: Any) -> ActionResult:
        """Create the object from the validated fields, and return what to show next."""
        raise NotImplementedError

    def set_choices(self, field: str, choices: Any) -> None:
        self.fields[field].choices = choices  # type: ignore[attr-defined]

    def project_choices(self) -> list[tuple[str, str]]:
        """Return the id and name of each project that the user can use, the default project first."""
        named = (
            self.scope.restrict(self.organization.projects.filter(delete_at=None))
            .order_by("name")
            .values_list("pk", "name")
        )
        return sorted(named, key=lambda project: project[1] != DEFAULT_PROJECT)

    def find_project(self, project_id: str) -> Project:
        return self.scope.get_project(project_id, own=True)


class CreateInProjectForm(CreateForm):
    """Creates an object in a project, which the user picks in an extra first field."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields = {"project": SelectField(choices=self.project_choices()), **self.fields}
