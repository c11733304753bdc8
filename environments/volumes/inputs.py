"""The console's field for the volumes that a session mounts."""

from typing import Any

from django import forms

from kimo.console import inputs


class MountLinesField(inputs.TextareaField):
    """A text area with a PATH=VOLUME on each line, which cleans to a dictionary."""

    def __init__(self) -> None:
        super().__init__(
            "More volumes", help_text="A path and a volume on each line, as in /mnt/data=datasets."
        )

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(map("=".join, value.items())) if isinstance(value, dict) else value

    def clean(self, value: Any) -> dict[str, str]:
        lines = [line.partition("=") for line in super().clean(value).splitlines() if line.strip()]
        by_path = {path.strip(): volume.strip() for path, _, volume in lines}
        if len(by_path) < len(lines) or not all(by_path.values()):
            raise forms.ValidationError("Write PATH=VOLUME on each line, and each path only once.")
        return by_path
