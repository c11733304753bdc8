"""The fields of the console's forms. They collect text and choices, which the API's serializers check."""

from collections.abc import Iterable
from typing import Any

from django import forms
from unfold import widgets

from kimo.core.app_files import env_files
from kimo.core.app_files.errors import InvalidFile

Choices = Iterable[tuple[Any, Any]]


class TextField(forms.CharField):
    widget = widgets.UnfoldAdminTextInputWidget

    def __init__(self, label: str | None = None, *, required: bool = False, **kwargs: Any) -> None:
        super().__init__(label=label, required=required, **kwargs)


class TextareaField(TextField):
    def __init__(self, label: str | None = None, *, rows: int = 3, **kwargs: Any) -> None:
        attributes = {"rows": rows, "class": "kimo-code", "spellcheck": "false"}
        super().__init__(label, widget=widgets.UnfoldAdminTextareaWidget(attributes), **kwargs)

    def to_python(self, value: Any) -> str:
        """Return the text with plain newlines. A browser sends each as CR LF, whatever was typed."""
        return str(super().to_python(value)).replace("\r\n", "\n")


class EnvLinesField(TextareaField):
    """A text area in the format of a .env file, which cleans to a dictionary."""

    def __init__(self, label: str, help_text: str = "") -> None:
        super().__init__(label, help_text=f"NAME=value, one on each line, as in a .env file. {help_text}")

    def prepare_value(self, value: Any) -> Any:
        return env_files.format_variables(value).strip() if isinstance(value, dict) else value

    def clean(self, value: Any) -> dict[str, str]:
        try:
            return env_files.parse_variables(super().clean(value), str(self.label))
        except InvalidFile as error:
            raise forms.ValidationError(error.message) from error


class SelectField(forms.ChoiceField):
    widget = widgets.UnfoldAdminSelectWidget

    def __init__(self, label: str | None = None, *, choices: Any = (), **kwargs: Any) -> None:
        super().__init__(label=label, choices=choices, **kwargs)


class HiddenListInput(forms.MultipleHiddenInput):
    """Sends a list's initial value even if it is empty. Django would take the submitted one in its place."""

    def format_value(self, value: Any) -> Any:
        return [*(value or ()), ""]

    def value_from_datadict(self, data: Any, files: Any, name: str) -> list[str]:
        return [each for each in super().value_from_datadict(data, files, name) or () if each]


class CheckboxesField(forms.MultipleChoiceField):
    hidden_widget = HiddenListInput
    widget = forms.CheckboxSelectMultiple(attrs={"class": "kimo-checkboxes"})

    def __init__(self, label: str | None = None, *, choices: Choices = (), **kwargs: Any) -> None:
        super().__init__(label=label, choices=list(choices), required=False, **kwargs)


class SwitchField(forms.BooleanField):
    widget = widgets.UnfoldBooleanSwitchWidget

    def __init__(self, label: str | None = None, **kwargs: Any) -> None:
        super().__init__(label=label, required=False, **kwargs)
