"""What the API says of a version's steps, and of what they have made."""

from rest_framework import serializers

from environments.catalog.models import Finding, Step
from kimo.core.api.fields import Filters, OrNullField


class StepSerializer(serializers.Serializer):
    name = serializers.CharField()
    state = serializers.ChoiceField(Step.State.choices)
    detail = serializers.CharField()


class ImageSerializer(serializers.Serializer):
    given = OrNullField(help_text="Null for the one that Kimo built.")
    pinned = serializers.CharField(help_text="What pods run.")
    scanned = serializers.BooleanField()
    signed = serializers.BooleanField()


class FindingSerializer(serializers.ModelSerializer):
    fixed_in = OrNullField()

    class Meta:
        model = Finding
        fields = (
            "advisory",
            "severity",
            "blocks",
            "package",
            "version",
            "fixed_in",
            "ecosystem",
            "summary",
            "image",
        )


class BuildLogQuery(Filters):
    lines = serializers.IntegerField(min_value=1, required=False, help_text="Only the last so many.")
    follow = serializers.BooleanField(default=False, help_text="As a stream of bytes, until the build ends.")


class BuildLogSerializer(serializers.Serializer):
    logs = serializers.CharField()


class SbomQuery(Filters):
    image = serializers.CharField(
        required=False, help_text="A service's, as given. The template's, unless given."
    )


class ContextSerializer(serializers.Serializer):
    digest = serializers.CharField(help_text="For a template's `context`.")
    size_bytes = serializers.IntegerField()
