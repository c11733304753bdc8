"""Forms only collect. The API's serializers and the lifecycle functions judge, so both refuse alike."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from django import forms
from django.db.models import Model
from unfold import widgets

from kimo.core.api.errors import invalid
from kimo.core.api.fields import Input
from kimo.core.errors import KimoError
from projects.access import Scope
from projects.models import DEFAULT_PROJECT, Organization, Project
from projects.serializers import ReasonInput, RequiredReasonInput


class Secret(NamedTuple):
    """For showing once, in the answer itself. A message would be stored in the session."""

    title: str
    value: str
    advice: str


Outcome = Model | Secret | str | None
"""What to show next: an object's page, a secret, an address, or the page that one came from."""


class Text(forms.CharField):
    widget = widgets.UnfoldAdminTextInputWidget


class Lines(forms.CharField):
    def __init__(self, *, rows: int = 3, **kwargs: Any) -> None:
        attributes = {"rows": rows, "class": "kimo-code", "spellcheck": "false"}
        super().__init__(widget=widgets.UnfoldAdminTextareaWidget(attributes), **kwargs)


class Variables(Lines):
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


class Choice(forms.ChoiceField):
    widget = widgets.UnfoldAdminSelectWidget


class Switch(forms.BooleanField):
    widget = widgets.UnfoldBooleanSwitchWidget

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(required=False, **kwargs)


class Form(forms.Form):
    shape: ClassVar[type[Input]] = Input

    @classmethod
    def initial_for(cls, instance: Model) -> dict[str, Any]:
        return {}

    def body(self) -> dict[str, Any]:
        """As the API would be sent it."""
        return {name: value for name, value in self.cleaned_data.items() if value not in ("", {})}

    def submit(self, perform: Callable[..., Outcome]) -> Outcome:
        """A refusal becomes the form's errors, beside the fields that it names."""
        if not self.is_valid():
            return None
        try:
            return perform(**self.checked())
        except KimoError as refusal:
            if refusal.fields and refusal.fields.keys() <= self.fields.keys():
                self.add_error(None, forms.ValidationError(dict(refusal.fields)))
            else:
                self.add_error(None, refusal.message)
        return None

    def checked(self, **options: Any) -> dict[str, Any]:
        serializer = self.shape(data=self.body(), **options)
        if not serializer.is_valid():
            raise invalid(serializer.errors)
        return dict(serializer.validated_data)


class Settings(Form):
    """Part of an object's settings, as in a PATCH. An empty field unsets one."""

    @classmethod
    def initial_for(cls, instance: Model) -> dict[str, Any]:
        shown, stored = cls.shape().fields, {name: getattr(instance, name) for name in cls.base_fields}
        return {
            name: shown[name].to_representation(value) for name, value in stored.items() if value is not None
        }

    def body(self) -> dict[str, Any]:
        fields = self.shape().fields
        return {
            name: None if value == "" and fields[name].allow_null else value
            for name, value in self.cleaned_data.items()
        }

    def checked(self, **options: Any) -> dict[str, Any]:
        return super().checked(partial=True)


class ReasonForm(Form):
    shape = ReasonInput
    reason = Text(required=False)


class RequiredReasonForm(Form):
    shape = RequiredReasonInput
    reason = Text()


class Creation(Form):
    """Makes something in one organization, with the scope that a key of it would have."""

    is_in_an_organization = True

    def __init__(self, data: Any, scope: Scope, organization: Organization) -> None:
        super().__init__(data)
        self.scope, self.organization = scope, organization

    def create(self, **body: Any) -> Outcome:
        raise NotImplementedError

    def offer(self, field: str, choices: Any) -> None:
        self.fields[field].choices = choices  # type: ignore[attr-defined]

    def projects(self) -> list[tuple[str, str]]:
        named = self.organization.projects.order_by("name").values_list("pk", "name")
        return sorted(named, key=lambda project: project[1] != DEFAULT_PROJECT)

    def find_project(self, project_id: str) -> Project:
        return self.scope.project(project_id, own=True)


class ProjectCreation(Creation):
    """Makes something in a project."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields = {"project": Choice(choices=self.projects()), **self.fields}
