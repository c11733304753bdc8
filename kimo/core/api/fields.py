"""Serializers and fields that accept loose spellings, but reject input whose meaning is unclear."""

import difflib
import re
import unicodedata
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from django.utils import timezone
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from kimo.core import money
from kimo.core.durations import YEAR_S, parse_duration


class Input(serializers.Serializer):
    # The base class of request bodies. It has no docstring, since every subclass's schema would show that.

    def to_internal_value(self, data: Any) -> Any:
        """Validate the data. An unknown field is an error, and a null for an optional one is dropped."""
        if isinstance(data, dict) and (unknown := [name for name in data if name not in self.fields]):
            raise serializers.ValidationError(
                {name[:100]: [self._unknown_field_message(name)] for name in unknown[:20]}
            )
        if isinstance(data, dict) and not self.root.partial:
            data = {name: value for name, value in data.items() if not self._means_default(name, value)}
        return super().to_internal_value(data)

    def _means_default(self, name: str, value: Any) -> bool:
        """Return whether the value is a null that stands for leaving out an optional, non-nullable field."""
        return value is None and not (self.fields[name].required or self.fields[name].allow_null)

    def _unknown_field_message(self, name: str) -> str:
        """Return the error message for an unknown field, suggesting the closest known name if any."""
        known, typed = list(self.fields.keys()), name[:100].lower()
        long_forms = re.compile(rf"{re.escape(typed)}_.*|{'.*'.join(map(re.escape, typed[:4]))}")
        exact = [typed] if typed in known else []
        close = [*exact, *filter(long_forms.fullmatch, known), *difflib.get_close_matches(typed, known)]
        return f"Unknown field. Did you mean {close[0]}?" if close else "Unknown field."


class Filters(serializers.Serializer):
    """Query parameters, all optional. Unknown ones are ignored, unless they look like a misspelt filter."""

    def get_fields(self) -> dict[str, serializers.Field]:
        fields = super().get_fields()
        for field in fields.values():
            field.required = False
        return fields

    def to_internal_value(self, data: Any) -> Any:
        for name in data.keys() - self.fields.keys():
            if close := difflib.get_close_matches(name[:100].lower(), list(self.fields), n=1, cutoff=0.75):
                raise serializers.ValidationError({name[:100]: [f"Unknown filter. Did you mean {close[0]}?"]})
        return super().to_internal_value(data)


class NameField(serializers.CharField):
    """A display name in any script, normalized to NFC and free of control characters."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_length=100, **kwargs)

    def to_internal_value(self, data: Any) -> str:
        name = unicodedata.normalize("NFC", super().to_internal_value(data))
        if any(unicodedata.category(character) == "Cc" for character in name):
            raise serializers.ValidationError("A name cannot hold line breaks or control characters.")
        return name


class LabelField(serializers.CharField):
    """A name that may become part of a host name. Two hyphens in a row are reserved for Kimo."""

    def to_internal_value(self, data: Any) -> str:
        label = super().to_internal_value(data).lower()
        if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", label):
            raise serializers.ValidationError("Use letters and digits, with single hyphens between them.")
        return label


class ChoiceField(serializers.ChoiceField):
    """A choice that is matched regardless of letter case and surrounding spaces."""

    def to_internal_value(self, data: Any) -> Any:
        for choice in self.choices:
            if str(choice).lower() == str(data).strip().lower():
                return choice
        raise serializers.ValidationError(f"Choose one of: {', '.join(map(str, self.choices))}.")


@extend_schema_field({"oneOf": [{"type": "number"}, {"type": "string"}], "example": "1h30m"})
class DurationField(serializers.Field):
    """A duration in seconds, given as a number or as text such as "1h30m"."""

    def __init__(self, *, min_value: float = 1, max_value: float = YEAR_S, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.min_value, self.max_value = min_value, max_value

    def to_internal_value(self, data: Any) -> float:
        try:
            seconds = parse_duration(data)
        except ValueError as error:
            raise serializers.ValidationError(str(error)) from None
        if not self.min_value <= seconds <= self.max_value:
            raise serializers.ValidationError(f"Must be from {self.min_value} to {self.max_value} seconds.")
        return float(seconds)

    def to_representation(self, value: float) -> float:
        return value


class MomentField(serializers.DateTimeField):
    """A time in RFC 3339 or a looser form, in UTC unless it names a zone, or in seconds since 1970."""

    default_error_messages = {
        "invalid": "Must be a date and time from 1970 to 8999, such as 2030-01-31T18:00:00Z."
    }

    def to_internal_value(self, value: Any) -> datetime:
        text = str(value).strip().upper().removesuffix("UTC").removesuffix("GMT").strip()
        if re.fullmatch(r"0|\d{9,10}(\.\d+)?", text):
            return datetime.fromtimestamp(float(text), UTC)
        moment = super().to_internal_value(re.sub(r" +(?=[Z+-])", "", text))
        return moment if 1970 <= moment.year < 9000 else self.fail("invalid")


class MoneyField(serializers.DecimalField):
    """An amount that is returned as a decimal string, and accepted as a string or a number."""

    def __init__(self, *, min_value: Decimal | None = Decimal(0), **kwargs: Any) -> None:
        super().__init__(money.DIGITS, money.PLACES, min_value=min_value, **kwargs)

    def validate_empty_values(self, data: Any) -> Any:
        """Bypass DecimalField's rule that empty text means null, since that is more often a mistake."""
        return serializers.Field.validate_empty_values(self, data)

    def to_internal_value(self, data: Any) -> Decimal:
        """Parse an amount. Thousands separators are allowed, but a decimal comma is rejected as unclear."""
        text = str(data).strip()
        if re.fullmatch(r"-?\d*,\d+", text):
            raise serializers.ValidationError(
                "A comma could mean two things. Use a point for decimals, as in 1500.25."
            )
        has_thousands = re.fullmatch(r"-?[1-9]\d{0,2}([, ]\d{3})+(\.\d*)?", text)
        digits = re.sub("[, ]", "", text) if has_thousands else text
        return super().to_internal_value(digits) + 0  # Adding zero turns -0 into 0.

    def to_representation(self, value: Any) -> str:
        return money.format_amount(value)


class OrNullField(serializers.CharField):
    """A text column whose empty value the API shows as null."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_null=True, **kwargs)

    def to_representation(self, value: Any) -> Any:
        return str(value) or None


class VerbatimField(serializers.CharField):
    """Text that keeps its white space and may be empty. A boolean becomes "true" or "false"."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_blank=True, trim_whitespace=False, **kwargs)

    def to_internal_value(self, data: Any) -> str:
        return str(data).lower() if isinstance(data, bool) else super().to_internal_value(data)


class NamesField(serializers.ListField):
    """A list of names, or one text with a comma or a line break after each."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(child=serializers.CharField(max_length=150), max_length=1000, **kwargs)

    def to_internal_value(self, data: Any) -> list[str]:
        if isinstance(data, str):
            data = [name for name in re.split(r"[,\r\n]", data) if name.strip()]
        return [unicodedata.normalize("NFC", name) for name in super().to_internal_value(data)]


class ExpiryInput(Input):
    ttl = DurationField(required=False, allow_null=True, help_text="Sets `expires_at` this long from now.")
    expires_at = MomentField(required=False, allow_null=True, help_text="Never, unless given.")

    def validate_expires_at(self, moment: datetime | None) -> datetime | None:
        if moment and moment <= timezone.now():
            raise serializers.ValidationError("That time has passed.")
        return moment

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        """Replace `ttl` with the `expires_at` that it means."""
        if "ttl" in data and data["ttl"] is None:
            data.setdefault("expires_at", data.pop("ttl"))
        elif "ttl" in data:
            if data.get("expires_at"):
                raise serializers.ValidationError({"ttl": "Give this or `expires_at`, and not both."})
            data["expires_at"] = timezone.now() + timedelta(seconds=data.pop("ttl"))
        return data
