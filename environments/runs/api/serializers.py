import re
from contextlib import suppress
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.exceptions import ValidationError

from environments.catalog.fields import STRING_ARRAY_SCHEMA, CommandField, VariablesField
from environments.interpreter import calls
from environments.runs import cells, output
from environments.runs.models import Run
from kimo.core.api.fields import (
    ChoiceField,
    DurationField,
    Filters,
    Input,
    MomentField,
    NameField,
    VerbatimField,
)
from kimo.core.durations import parse_duration

MAX_STDIN_BYTES = 2**20
DEFAULT_TIMEOUT_MS = 3600_000
MAX_TIMEOUT_MS = 30 * 86400_000


class MillisecondsField(DurationField):
    """A duration in milliseconds, given as a bare number of them, or as text with a unit such as "30s"."""

    def to_internal_value(self, data: Any) -> int:
        text = str(data).strip()
        with suppress(ValueError):
            milliseconds = parse_duration(text) * (1 if re.fullmatch(r"[\d.eE+]+", text) else 1000)
            if 1 <= milliseconds <= MAX_TIMEOUT_MS:
                return round(milliseconds)
        raise ValidationError(f'Must be 1 to {MAX_TIMEOUT_MS} milliseconds, or text such as "30s".')


class ProcessInput(Input):
    env = VariablesField(default=dict)
    cwd = VerbatimField(max_length=4096, default="", help_text="Absolute, or relative to the workspace.")


class ContextNameField(serializers.CharField):
    def to_internal_value(self, data: Any) -> str:
        if not calls.CONTEXT_NAME.fullmatch(name := super().to_internal_value(data).lower()):
            raise ValidationError(
                "Use up to 64 letters, digits and the characters - _ . +, but none of those first."
            )
        return name


class LanguageField(serializers.CharField):
    """The name of a programming language. A common abbreviation is replaced with the full name."""

    def to_internal_value(self, data: Any) -> str:
        if not calls.LANGUAGE_NAME.fullmatch(name := super().to_internal_value(data).lower()):
            raise ValidationError("This is not the name of a language, such as python or bash.")
        return calls.LANGUAGE_ALIASES.get(name, name)


class RunInput(ProcessInput):
    command = CommandField(required=False, help_text="A string for `sh -c`, or a list of arguments.")
    code = VerbatimField(required=False, help_text="Code to run in a kernel, in place of `command`.")
    context = ContextNameField(  # type: ignore[assignment]
        required=False, help_text="Code in one context shares its variables. Each language has a `default`."
    )
    language = LanguageField(required=False, help_text="By default the context's, or python.")
    stdin = VerbatimField(default="")
    keep_stdin_open = serializers.BooleanField(default=False, help_text="For `PUT /runs/{id}/stdin`.")
    timeout_ms = MillisecondsField(default=DEFAULT_TIMEOUT_MS)

    def validate_command(self, command: list[str]) -> list[str]:
        if not command:
            raise ValidationError("The command cannot be empty.")
        return command

    def validate_code(self, code: str) -> str:
        if len(code.encode()) > cells.MAX_CODE_BYTES:
            raise ValidationError("Can be 1 MiB at most. Put data in a file.")
        return code

    def validate_stdin(self, stdin: str) -> str:
        if len(stdin.encode()) > MAX_STDIN_BYTES:
            raise ValidationError("Can be 1 MiB at most. Stream it, with keep_stdin_open.")
        return stdin

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        if data["stdin"] and data["keep_stdin_open"]:
            raise ValidationError({"stdin": "With keep_stdin_open, PUT all of the input."})
        if ("command" in data) == ("code" in data):
            raise ValidationError({"command": "Give either a command or code."})
        unused = ("context", "language") if "command" in data else ("stdin", "keep_stdin_open")
        if given := [name for name in unused if data.get(name)]:
            raise ValidationError(
                {given[0]: f"It goes only with {'code' if 'command' in data else 'a command'}."}
            )
        if "command" in data:
            return data
        context, language = calls.choose_context(data.get("context", ""), data.get("language", ""))
        return data | {"command": [], "context": context, "language": language}


class RunSummarySerializer(serializers.ModelSerializer):
    session = serializers.SerializerMethodField()
    environment = serializers.SerializerMethodField()
    instance = serializers.SerializerMethodField()
    command = serializers.SerializerMethodField(help_text="Null for a run of code.")
    context = serializers.CharField(help_text="Empty for a command.")  # type: ignore[assignment]
    truncated = serializers.SerializerMethodField(help_text="Whether `stdout` or `stderr` is cut short.")

    class Meta:
        model = Run
        fields: tuple[str, ...] = (
            *("id", "organization", "project", "session", "environment", "instance"),
            *("command", "context", "language", "cwd", "timeout_ms"),
            *("state", "reason", "detail", "exit_code", "truncated", "stdout_bytes", "stderr_bytes"),
            *("output_capped", "created_at", "started_at", "ended_at"),
        )

    def get_session(self, run: Run) -> str | None:
        return run.target_id if run.target_kind == "session" else None

    def get_environment(self, run: Run) -> str | None:
        return run.target_id if run.target_kind == "environment" else None

    def get_instance(self, run: Run) -> str | None:
        return run.target_id if run.target_kind == "instance" else None

    @extend_schema_field({"oneOf": [{"type": "string"}, STRING_ARRAY_SCHEMA], "nullable": True})
    def get_command(self, run: Run) -> str | list[str] | None:
        return None if run.context else run.command

    def get_truncated(self, run: Run) -> bool:
        return max(run.stdout_bytes, run.stderr_bytes) > output.HEAD_BYTES


class CellExceptionSerializer(serializers.Serializer):
    name = serializers.CharField()
    value = serializers.CharField()
    traceback = serializers.CharField()


class RunSerializer(RunSummarySerializer):
    stdout = serializers.SerializerMethodField(help_text="The first 64 KiB, as text.")
    stderr = serializers.SerializerMethodField(help_text="The first 64 KiB, as text.")

    results = serializers.SerializerMethodField(help_text="What code has shown, as Jupyter's MIME bundles.")
    exception = CellExceptionSerializer(allow_null=True)

    class Meta(RunSummarySerializer.Meta):
        fields = (
            *(*RunSummarySerializer.Meta.fields, "stdout", "stderr"),
            *("code", "results", "exception", "execution_count"),
        )

    def get_results(self, run: Run) -> list[dict[str, Any]]:
        return [result.data for result in cells.read_results(run)]

    def get_stdout(self, run: Run) -> str:
        return output.Stream(run, "stdout").text

    def get_stderr(self, run: Run) -> str:
        return output.Stream(run, "stderr").text


class RunQuery(Filters):
    state = ChoiceField(Run.State.values)
    project = NameField()
    session = serializers.CharField(source="target_id")
    environment = serializers.CharField(source="target_id")
    instance = serializers.CharField(source="target_id")


class StdinQuery(Filters):
    close = serializers.BooleanField(default=True, help_text="Whether the input ends after this body.")


class StdinResultSerializer(serializers.Serializer):
    bytes = serializers.IntegerField(help_text="The size of the body, all of which has been written.")


class OutputQuery(Filters):
    offset = serializers.IntegerField(min_value=0, max_value=2**53, default=0)
    follow = serializers.BooleanField(default=False, help_text="Stream until the process ends.")


class PruneInput(Input):
    project = NameField(required=False)
    before = MomentField(help_text="The runs that ended before this time are deleted.")


class PrunedSerializer(serializers.Serializer):
    deleted = serializers.IntegerField()
    more = serializers.BooleanField(help_text="Call again for the rest.")
