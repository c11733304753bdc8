"""Serializer fields for the parts of a template definition that need more than a type check."""

import posixpath
import re
from collections.abc import Collection
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.serializers import ValidationError

from environments.runtime import egress
from environments.runtime.spec import WORKSPACE_FOLDER
from kimo.core.api.fields import VerbatimField

MAX_VARIABLES = 256
MAX_TEXT_BYTES = 64 * 2**10
MAX_FILES = 1000
MAX_FILES_BYTES = 512 * 2**10
MAX_DESTINATIONS = 100
SYSTEM_FOLDERS = (WORKSPACE_FOLDER, "/bin", "/dev", "/etc", "/kimo", "/lib", "/proc", "/sys", "/tmp", "/usr")
RESERVED_PREFIXES = ("/dev/", "/kimo/", "/proc/", "/sys/")
STRING_ARRAY_SCHEMA = {"type": "array", "items": {"type": "string"}}


def _check_total_size(texts: list[str], max_bytes: int) -> None:
    if sum(len(text.encode()) for text in texts) > max_bytes:
        raise ValidationError(f"The total size can be {max_bytes // 2**10} KiB at most.")


def normalize_script(text: str) -> str:
    """Strip the BOM and CRLFs that stop a `#!` script from Windows from running. Other text is unchanged."""
    script = text.removeprefix("\ufeff")
    if not script.startswith("#!"):
        return text
    return script.replace("\r\n", "\n") if script.partition("\n")[0].endswith("\r") else script


def _clean_relative_path(given: str) -> str:
    """Return the normalized path. Raises ValidationError if it is too long, or no file in the workspace."""
    path = posixpath.normpath(given)
    if path.split("/")[0] in ("", ".", "..") or given.endswith("/"):
        raise ValidationError(f"{given[:100]!r} does not name a file inside the workspace.")
    if len(path.encode()) > 1024 or any(len(part.encode()) > 255 for part in path.split("/")):
        raise ValidationError(f"{given[:100]!r} is too long: 255 bytes for a name, 1024 for a path.")
    return path


def check_path_conflicts(paths: Collection[str]) -> None:
    """Raise ValidationError if one of the file paths is also a parent folder of another."""
    folders = {path[:end] for path in paths for end, character in enumerate(path) if character == "/"}
    if conflicts := folders.intersection(paths):
        raise ValidationError(f"{min(conflicts)!r} cannot be both a file and a folder.")


def normalize_destinations(entries: list[Any]) -> list[str]:
    """Return the entries of an `egress` in their stored form. Raises ValidationError."""
    if len(entries) > MAX_DESTINATIONS:
        raise ValidationError(f"There can be {MAX_DESTINATIONS} host names and CIDRs at most.")
    try:
        return [egress.normalize(str(entry)) for entry in entries]
    except ValueError as error:
        raise ValidationError(str(error)) from None


class VariablesField(serializers.DictField):
    child = VerbatimField()
    reserved = re.compile(r"PORT(_.*)?|WORKSPACE(_ALIAS)?|VOLUME")

    def to_internal_value(self, data: Any) -> dict[str, str]:
        if isinstance(data, dict) and len(data) > MAX_VARIABLES:
            raise ValidationError(f"There can be {MAX_VARIABLES} variables at most.")
        variables = super().to_internal_value(data)
        for name in variables:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
                raise ValidationError(f"{name[:50]!r} is not a variable name: use letters, digits and _.")
            if self.reserved.fullmatch(name):
                raise ValidationError(f"{name} is set by Kimo.")
        _check_total_size([*variables, *variables.values()], MAX_TEXT_BYTES)
        return variables


class FilesField(serializers.DictField):
    child = VerbatimField()

    def to_internal_value(self, data: Any) -> dict[str, str]:
        if isinstance(data, dict) and len(data) > MAX_FILES:
            raise ValidationError(f"There can be {MAX_FILES} files at most.")
        files: dict[str, str] = {}
        for given, text in super().to_internal_value(data).items():
            if (path := _clean_relative_path(given)) in files:
                raise ValidationError(f"{path!r} is given twice.")
            files[path] = normalize_script(text)
        _check_total_size([*files, *files.values()], MAX_FILES_BYTES)
        check_path_conflicts(files)
        return files


class FlagFileField(serializers.CharField):
    """A file's path. It is made relative if it lies in the workspace, and otherwise stays absolute."""

    def to_internal_value(self, data: Any) -> str:
        given = re.sub(r"^/+", "/", super().to_internal_value(data))
        given = re.sub(r"^(~|\$HOME|\$WORKSPACE)/", f"{WORKSPACE_FOLDER}/", given)
        path = posixpath.normpath(given).removeprefix(f"{WORKSPACE_FOLDER}/") + "/" * given.endswith("/")
        if not path.startswith("/"):
            return _clean_relative_path(path)
        if path.endswith("/") or path in SYSTEM_FOLDERS or path.startswith(RESERVED_PREFIXES) or ":" in path:
            raise ValidationError(f"{given[:100]!r} is a folder or is reserved. Try /flag.txt or flag.txt.")
        return "/" + _clean_relative_path(path[1:])


class AbsolutePathField(serializers.CharField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_length=1024, **kwargs)

    def to_internal_value(self, data: Any) -> str:
        if not (given := super().to_internal_value(data)).startswith("/"):
            raise ValidationError("Must be an absolute path.")
        return posixpath.normpath("/" + given.lstrip("/"))


class ContainerfileField(serializers.CharField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(trim_whitespace=False, **kwargs)

    def to_internal_value(self, data: Any) -> str:
        text = super().to_internal_value(data).removeprefix("\ufeff").replace("\r\n", "\n")
        _check_total_size([text], MAX_TEXT_BYTES)
        if not re.search(r"^[ \t]*FROM\b", text, re.IGNORECASE | re.MULTILINE):
            raise ValidationError("It has no FROM line. Give the file's text, and not its name.")
        return text


class DigestField(serializers.CharField):
    def to_internal_value(self, data: Any) -> str:
        digits = super().to_internal_value(data).lower().removeprefix("sha256:")
        if not re.fullmatch(r"[0-9a-f]{64}", digits):
            raise ValidationError("Must be the `digest` that PUT /contexts returned.")
        return f"sha256:{digits}"


class UserField(serializers.IntegerField):
    default_error_messages = {"invalid": "Must be a user's number, or root."}

    def to_internal_value(self, data: Any) -> int:
        return super().to_internal_value(0 if str(data).strip().lower() == "root" else data)


class CapabilitiesField(serializers.ListField):
    child = serializers.CharField(max_length=40)

    def to_internal_value(self, data: Any) -> list[str]:
        return sorted({name.upper().removeprefix("CAP_") for name in super().to_internal_value(data)})


@extend_schema_field({"oneOf": [{"type": "string"}, STRING_ARRAY_SCHEMA]})
class CommandField(serializers.ListField):
    """A list of arguments, or one string for the shell."""

    child = VerbatimField()
    default_error_messages = {"not_a_list": "Must be a string for the shell, or a list of arguments."}

    def to_internal_value(self, data: Any) -> list[str]:
        if isinstance(data, str):
            data = ["sh", "-c", data.replace("\r\n", "\n")] if data.strip() else []
        if isinstance(data, list) and len(data) > 1000:
            raise ValidationError("There can be 1000 arguments at most.")
        arguments = super().to_internal_value(data)
        if arguments and not arguments[0].strip():
            raise ValidationError("The first argument names the program, and cannot be empty.")
        _check_total_size(arguments, MAX_TEXT_BYTES)
        return arguments


@extend_schema_field({"oneOf": [{"type": "boolean"}, STRING_ARRAY_SCHEMA]})
class EgressField(serializers.Field):
    """A boolean, or a list of host names, wildcards and CIDRs, which is normalized and sorted."""

    def to_internal_value(self, data: Any) -> bool | list[str]:
        if not isinstance(data, list):
            messages: Any = {"invalid": "Must be true, false, or a list of CIDRs and host names."}
            return serializers.BooleanField(error_messages=messages).to_internal_value(data)
        allowed = egress.from_entries(normalize_destinations(data))
        if (rules := egress.parse(allowed)).excluded and not rules.has_dns:
            raise ValidationError("An entry with ! takes addresses away from * or from a name. Add one.")
        return allowed if isinstance(allowed, bool) else list(allowed)

    def to_representation(self, value: Any) -> Any:
        return value


class UrlPathField(serializers.CharField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_length=500, **kwargs)

    def to_internal_value(self, data: Any) -> str:
        path = super().to_internal_value(data)
        if "://" in path or not re.fullmatch(r"[!-~]+", path):
            raise ValidationError("Must be a path such as /health, with other characters percent-encoded.")
        return "/" + path.removeprefix("/")
