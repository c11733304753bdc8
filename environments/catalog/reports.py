"""Serializers for a version's build: its steps, images, findings, log, SBOM and context."""

from rest_framework import serializers

from environments.catalog.models import BuildStep, Finding
from kimo.core.api.fields import Filters, OrNullField


class StepSerializer(serializers.Serializer):
    name = serializers.CharField()
    state = serializers.ChoiceField(BuildStep.State.choices)
    detail = serializers.CharField()


class ImageSerializer(serializers.Serializer):
    given = OrNullField(help_text="The name in the definition. Null for an image that Kimo built.")
    pinned = serializers.CharField(help_text="The name that pods run, with its digest.")
    scanned = serializers.BooleanField()
    signed = serializers.BooleanField()


class FindingSerializer(serializers.ModelSerializer):
    fixed_in = OrNullField()

    class Meta:
        model = Finding
        fields = (
            *("advisory", "severity", "blocks", "package", "version"),
            *("fixed_in", "ecosystem", "summary", "image"),
        )


class BuildLogQuery(Filters):
    lines = serializers.IntegerField(min_value=1, required=False, help_text="Return only the last N lines.")
    follow = serializers.BooleanField(default=False, help_text="Stream raw bytes until the build ends.")


class BuildLogSerializer(serializers.Serializer):
    logs = serializers.CharField()


class SbomQuery(Filters):
    image = serializers.CharField(required=False, help_text="A service's image. The default is the main one.")


class ContextSerializer(serializers.Serializer):
    digest = serializers.CharField(help_text="The value for a template's `context` or `archive`.")
    size_bytes = serializers.IntegerField()
