"""Serializers for what the SDK's `Template` sends."""

from typing import Any

from rest_framework import serializers

from environments.compat.e2b.errors import Unsupported
from environments.compat.e2b.inputs import PageQuery, SandboxSizeInput, SdkInput
from environments.compat.e2b.templates.names import DEFAULT_TAG
from environments.compat.e2b.templates.recipes import TRANSLATORS, SdkStep
from environments.runtime.spec import RegistryLogin
from kimo.core.api.fields import ChoiceField, Filters, VerbatimField

MAX_STEPS = 250
MAX_TAGS = 100
MAX_COMMAND_BYTES = 64 * 2**10
FILES_HASH = r"[0-9a-f]{64}"


class TagField(serializers.RegexField):
    def __init__(self, **kwargs: Any) -> None:
        messages: Any = {"invalid": "A tag has up to 128 letters, digits, dots, hyphens and underscores."}
        super().__init__(r"\A[A-Za-z0-9._-]{1,128}\Z", error_messages=messages, **kwargs)

    def to_internal_value(self, data: Any) -> str:
        return super().to_internal_value(data).lower()


class TaggedNameField(serializers.RegexField):
    def __init__(self, **kwargs: Any) -> None:
        messages: Any = {"invalid": "Use up to 128 letters, digits, - and _, with an optional `:tag`."}
        pattern = r"\A[A-Za-z0-9][A-Za-z0-9._/-]{0,127}(:[A-Za-z0-9._-]{1,128})?\Z"
        super().__init__(pattern, error_messages=messages, **kwargs)


class BuildRequestInput(SandboxSizeInput):
    name = TaggedNameField(required=False)
    alias = TaggedNameField(required=False)
    tags = serializers.ListField(child=TagField(), max_length=MAX_TAGS, default=list)

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        """Return the name without its tag, all of the tags, and the tier if a size is given."""
        if not (reference := data.get("name") or data.get("alias")):
            raise serializers.ValidationError({"name": "This field is required."})
        name, _, tag = reference.lower().partition(":")
        tags = list(dict.fromkeys(filter(None, [tag, *data["tags"]]))) or [DEFAULT_TAG]
        return {"given_name": name, "tags": tags, "tier": super().validate(data)["size"].get("tier")}


class StepInput(serializers.Serializer):
    """Other keys are ignored: they only tell the SDK itself how to upload."""

    type = ChoiceField(list(TRANSLATORS))
    args = serializers.ListField(child=VerbatimField(), max_length=1000, default=list)
    filesHash = serializers.RegexField(rf"\A{FILES_HASH}\Z", default="")
    force = serializers.BooleanField(default=False, allow_null=True)

    def validate_args(self, arguments: list[str]) -> list[str]:
        if sum(len(each.encode()) for each in arguments) > MAX_COMMAND_BYTES:
            raise serializers.ValidationError(f"A step can be {MAX_COMMAND_BYTES // 2**10} KiB at most.")
        return arguments


class ImageRegistryInput(serializers.Serializer):
    type = ChoiceField(["registry", "gcp", "aws"])
    username = serializers.CharField(max_length=256, default="")
    password = VerbatimField(max_length=16384, default="")
    serviceAccountJson = VerbatimField(max_length=16384, default="")


class BuildStartInput(SdkInput):
    fromImage = serializers.RegexField(
        r"\A[A-Za-z0-9._/:@-]{1,400}\Z",
        default="",
        allow_blank=True,
        error_messages={"invalid": "It is not the name of an image."},
    )
    fromTemplate = serializers.CharField(max_length=300, default="", allow_blank=True)
    fromImageRegistry = ImageRegistryInput(default=None, allow_null=True)
    steps = serializers.ListField(child=StepInput(), max_length=MAX_STEPS, default=list)
    startCmd = VerbatimField(max_length=MAX_COMMAND_BYTES, default="")
    readyCmd = VerbatimField(max_length=MAX_COMMAND_BYTES, default="")
    force = serializers.BooleanField(default=False)

    def validate_fromImageRegistry(self, registry: dict[str, str] | None) -> RegistryLogin | None:
        if registry is None:
            return None
        if registry["type"] == "aws":
            alternative = "Give from_image() the user AWS, and the output of `aws ecr get-login-password`."
            raise Unsupported("from_aws_registry()", alternative)
        if registry["type"] == "gcp":
            return RegistryLogin("_json_key", registry["serviceAccountJson"])
        return RegistryLogin(registry["username"], registry["password"])

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of `lifecycle.start_build`. A step's `force` applies to the whole build."""
        if bool(data["fromImage"]) == bool(data["fromTemplate"]):
            raise serializers.ValidationError("Give either `fromImage` or `fromTemplate`.")
        return {
            "image": data["fromImage"],
            "parent": data["fromTemplate"],
            "login": data["fromImageRegistry"],
            "steps": [SdkStep(each["type"], each["args"], each["filesHash"]) for each in data["steps"]],
            "start_command": data["startCmd"],
            "ready_command": data["readyCmd"],
            "skips_cache": data["force"] or any(each["force"] for each in data["steps"]),
        }


class TagAssignmentInput(SdkInput):
    target = TaggedNameField()
    tags = serializers.ListField(child=TagField(), min_length=1, max_length=MAX_TAGS)


class TagRemovalInput(SdkInput):
    name = TaggedNameField()
    tags = serializers.ListField(child=TagField(), min_length=1, max_length=MAX_TAGS)


class BuildStatusQuery(Filters):
    logsOffset = serializers.IntegerField(min_value=0, default=0)


class BuildListQuery(PageQuery):
    statuses = serializers.RegexField(r"\A((waiting|building|ready|error)(,|\Z))+\Z")
    tags = serializers.CharField()
