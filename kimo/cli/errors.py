"""Errors that end a command with a message and no traceback."""

from typing import TYPE_CHECKING, Any

import click

from kimo.cli.text import escape_controls

if TYPE_CHECKING:
    from kimo.core.app_files.documents import Document


class CliError(click.ClickException):
    """An error that click prints to standard error before it exits with 1."""

    def format_message(self) -> str:
        """Return the message with every control character escaped, except its line breaks."""
        return "\n".join(map(escape_controls, self.message.split("\n")))


class ApiResponseError(CliError):
    """An error response of the API. `fields` has the messages for each invalid field, by dotted path."""

    def __init__(self, status: int, error: dict[str, Any]) -> None:
        super().__init__(error["message"] + (" Check KIMO_API_KEY." if status == 401 else ""))
        self.status = status
        self.fields: dict[str, list[str]] = error.get("fields", {})

    def locate_in(self, document: "Document") -> CliError:
        """Return the error with the document's file and line for each message, if it is about the body."""
        if not self.fields and self.status not in (400, 413):
            return self
        return CliError("\n".join(document.explain(self.fields or {"body": self.message})))


class OutageError(CliError):
    """Kimo is unreachable or unavailable. The same request may succeed later."""


def to_cli_error(error: OSError | CliError) -> CliError:
    """Return an OSError as a CliError that names the file and the cause. Return a CliError unchanged."""
    if isinstance(error, CliError):
        return error
    path, cause = error.filename2 or error.filename, error.strerror or error
    return CliError(f"{path}: {cause}." if path else f"{cause}.")
