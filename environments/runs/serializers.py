import base64
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from environments.catalog.fields import STRINGS, CommandField, VariablesField
from environments.guest.answers import Entry, Process
from environments.guest.link import plain
from environments.runs import lifecycle, output
from environments.runs.models import Run
from kimo.core.api.fields import ChoiceField, DurationField, Filters, Input, NameField, VerbatimField

MAX_STDIN_BYTES = 2**20
MAX_TIMEOUT_MS = 30 * 86400_000
SIGNALS = ("SIGINT", "SIGTERM", "SIGKILL", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGSTOP", "SIGCONT")


class MillisecondsField(DurationField):
    """A bare number is milliseconds. Text with a unit means what it says."""

    def to_internal_value(self, data: Any) -> int:
        try:
            milliseconds = float(str(data)[:64])
        except ValueError:
            milliseconds = super().to_internal_value(data) * 1000
        if not 1 <= milliseconds <= MAX_TIMEOUT_MS:
            raise serializers.ValidationError(f"Must be from 1 to {MAX_TIMEOUT_MS} milliseconds.")
        return round(milliseconds)


class ModeField(serializers.CharField):
    def to_internal_value(self, data: Any) -> Any:
        digits = super().to_internal_value(data).lower().removeprefix("0o")
        if not (len(digits) in (3, 4) and set(digits) <= set("01234567")):
            raise serializers.ValidationError("Must be an octal mode, such as 644 or 0755.")
        return int(digits, 8)


class ProcessInput(Input):
    env = VariablesField(default=dict)
    cwd = VerbatimField(max_length=4096, default="", help_text="From the workspace, unless it begins with /.")


class RunInput(ProcessInput):
    command = CommandField(help_text="A string for `sh -c`, or a list of arguments.")
    stdin = VerbatimField(default="", allow_null=True)
    timeout_ms = MillisecondsField(least=0, default=lifecycle.DEFAULT_TIMEOUT_MS)

    def validate_command(self, command: list[str]) -> list[str]:
        if not command:
            raise serializers.ValidationError("It cannot be empty.")
        return command

    def validate_stdin(self, stdin: str | None) -> str:
        if len((stdin or "").encode()) > MAX_STDIN_BYTES:
            raise serializers.ValidationError("Can be 1 MiB at most. Upload a file, and read that.")
        return stdin or ""


class RunSummarySerializer(serializers.ModelSerializer):
    session = serializers.SerializerMethodField()
    environment = serializers.SerializerMethodField()
    command = serializers.SerializerMethodField()
    truncated = serializers.SerializerMethodField(
        help_text="Whether there is more than `stdout` and `stderr` show."
    )

    class Meta:
        model = Run
        fields: tuple[str, ...] = (
            *("id", "organization", "project", "session", "environment", "command", "cwd", "timeout_ms"),
            *("state", "reason", "detail", "exit_code", "truncated", "stdout_bytes", "stderr_bytes"),
            *("output_capped", "created_at", "started_at", "ended_at"),
        )

    def get_session(self, run: Run) -> str | None:
        return run.workplace_id if run.workplace_kind == "session" else None

    def get_environment(self, run: Run) -> str | None:
        return run.workplace_id if run.workplace_kind == "environment" else None

    @extend_schema_field({"oneOf": [{"type": "string"}, STRINGS]})
    def get_command(self, run: Run) -> str | list[str]:
        return run.command

    def get_truncated(self, run: Run) -> bool:
        return max(run.stdout_bytes, run.stderr_bytes) > output.HEAD_BYTES


class RunSerializer(RunSummarySerializer):
    stdout = serializers.SerializerMethodField(help_text="The first 64 KiB, as text.")
    stderr = serializers.SerializerMethodField(help_text="The first 64 KiB, as text.")

    class Meta(RunSummarySerializer.Meta):
        fields = (*RunSummarySerializer.Meta.fields, "stdout", "stderr")

    def get_stdout(self, run: Run) -> str:
        return output.Stream(run, "stdout").text

    def get_stderr(self, run: Run) -> str:
        return output.Stream(run, "stderr").text


class RunQuery(Filters):
    state = ChoiceField(Run.State.values, required=False)
    project = NameField(required=False)
    session = serializers.CharField(required=False, source="workplace_id")
    environment = serializers.CharField(required=False, source="workplace_id")


class OutputQuery(Filters):
    offset = serializers.IntegerField(min_value=0, max_value=2**53, default=0)
    follow = serializers.BooleanField(default=False, help_text="Go on until it has ended.")


class FileQuery(Filters):
    at = ChoiceField(["workspace", "volume"], default="workspace", help_text="Where the path begins.")


class UploadQuery(FileQuery):
    mode = ModeField(default=None, help_text="That of the file which it replaces, or 644, unless given.")


class DownloadQuery(FileQuery):
    limit = serializers.IntegerField(min_value=1, max_value=1000, default=1000, help_text="For a folder.")
    cursor = serializers.RegexField(r"\A[!-~]{1,765}\Z", default="")


class EntrySerializer(serializers.Serializer):
    name = serializers.SerializerMethodField()
    href = serializers.CharField(
        source="name", help_text="The name for a URL, exact even if it is not UTF-8."
    )
    type = serializers.ChoiceField(["file", "folder", "link", "other"])
    size = serializers.IntegerField()
    mode = serializers.SerializerMethodField()
    modified_at = serializers.SerializerMethodField()

    def get_name(self, entry: Entry) -> str:
        return unquote(entry.name)

    def get_mode(self, entry: Entry) -> str:
        return f"{entry.mode:04o}"

    def get_modified_at(self, entry: Entry) -> datetime:
        return datetime.fromtimestamp(entry.modified, UTC)


class SizeInput(Input):
    cols = serializers.IntegerField(min_value=1, max_value=1000, default=80)
    rows = serializers.IntegerField(min_value=1, max_value=1000, default=24)


class TerminalInput(ProcessInput, SizeInput):
    command = CommandField(default=list, help_text="bash, or else sh, unless given.")


class KeysInput(Input):
    text = VerbatimField(max_length=2**16, default="")
    base64 = serializers.CharField(max_length=2**17, default="", help_text="For bytes that are not text.")

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"data": data["text"].encode() + base64.b64decode(data["base64"], validate=True)}
        except ValueError:
            raise serializers.ValidationError({"base64": "It is not valid Base64."}) from None


class SignalInput(Input):
    signal = serializers.CharField(max_length=10, help_text=f"One of {', '.join(SIGNALS)}.")

    def validate_signal(self, name: str) -> str:
        return ChoiceField(SIGNALS).to_internal_value("SIG" + name.upper().removeprefix("SIG"))


class TerminalSerializer(serializers.Serializer):
    id = serializers.CharField()
    pid = serializers.IntegerField(allow_null=True)
    command = serializers.SerializerMethodField()
    cols = serializers.SerializerMethodField()
    rows = serializers.SerializerMethodField()
    output_bytes = serializers.IntegerField()
    exit_code = serializers.IntegerField(
        source="ending.exit_code", allow_null=True, help_text="Once it has ended."
    )

    def get_command(self, terminal: Process) -> list[str]:
        return [plain(word) for word in terminal.argv]

    def get_cols(self, terminal: Process) -> int:
        return terminal.size[0] if terminal.size else 0

    def get_rows(self, terminal: Process) -> int:
        return terminal.size[1] if terminal.size else 0
