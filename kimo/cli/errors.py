from typing import Any

import click

from kimo.cli.text import printable


class Failure(click.ClickException):
    def format_message(self) -> str:
        return "\n".join(map(printable, self.message.split("\n")))


class Refusal(Failure):
    """The API has answered with an error."""

    def __init__(self, status: int, error: dict[str, Any]) -> None:
        super().__init__(error["message"] + (" Check KIMO_API_KEY." if status == 401 else ""))
        self.status = status
        self.fields: dict[str, list[str]] = error.get("fields", {})


class Outage(Failure):
    """Kimo cannot answer now. The same call may work later."""


def of_os(error: OSError) -> Failure:
    path = error.filename2 or error.filename
    return Failure(f"{f'{path}: ' if path else ''}{error.strerror or error}.")
