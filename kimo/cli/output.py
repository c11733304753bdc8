"""Printing. Results go to standard output, as text or as JSON. Everything else goes to standard error."""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import click

from kimo.cli import text
from kimo.cli.parsing import wants_json

STATE_FIELDS = ("state", "status", "phase", "to")
COLOURS = {
    **dict.fromkeys(["active", "running", "ready", "available", "attached", "succeeded", "paid"], "green"),
    **dict.fromkeys(["starting", "pending", "provisioning", "creating", "building", "draining"], "yellow"),
    **dict.fromkeys(["failed", "error", "timed_out", "unhealthy", "past_due", "disabled"], "red"),
}
GAP = "  "
MIN_LAST_WIDTH = 24  # A table's last column is never truncated to less.


def note(message: str) -> None:
    """Print one line to standard error, with its control characters escaped."""
    click.echo(text.escape_controls(message), err=True)


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(rows: Sequence[dict[str, Any]], columns: Sequence[str], *, truncate: bool = True) -> None:
    """Print the rows as a table, without the columns that no row has. With --json, print them whole.

    Only the last column is truncated, and only on a terminal, so that an id can always be copied.
    """
    if wants_json():
        print_json(rows)
        return
    from rich.cells import cell_len, set_cell_size

    columns = [name for name in columns if not rows or any(name in row for row in rows)]
    header = [name.removesuffix("_at").removesuffix("_s").upper() for name in columns]
    lines = [header, *([_format_cell(name, row.get(name)) for name in columns] for row in rows)]
    widths = [max(cell_len(line[index]) for line in lines) for index in range(len(columns) - 1)]
    room = max(shutil.get_terminal_size().columns - sum(widths) - len(GAP) * len(widths), MIN_LAST_WIDTH)
    for line in lines:
        *cells, last = line
        if truncate and sys.stdout.isatty() and cell_len(last) > room:
            last = set_cell_size(last, room - 1) + "…"
        padded = map(_colour_state, columns, map(set_cell_size, cells, widths))
        click.echo(click.style(GAP.join([*padded, last]), bold=True if line is header else None))


def print_details(item: dict[str, Any]) -> None:
    """Print each non-empty field of an API object beside its name. With --json, print the object whole."""
    if wants_json():
        print_json(item)
        return
    fields = [(text.escape_controls(path), value) for path, value in _flatten(item) if value]
    width = max(len(path) for path, _ in fields)
    for path, value in fields:
        for index, line in enumerate(value.splitlines()):
            label = click.style(("" if index else path).ljust(width), bold=True)
            click.echo(label + GAP + _colour_state(path, text.escape_controls(line.expandtabs())))


def _format_cell(field: str, value: Any) -> str:
    """Return a value in its short form for a table, or "-" if it is empty."""
    if value and field.endswith("_at"):
        return text.format_relative_time(value)
    if value and field == "digest":
        return value.removeprefix("sha256:")[:12]
    if value and field in ("cost", "amount"):
        return f"{Decimal(value):.4f}"
    return text.escape_controls(text.format_value(field, value)) or "-"


def _colour_state(field: str, cell: str) -> str:
    """Return the cell in its state's colour if the field is a state, and otherwise unchanged."""
    colour = COLOURS.get(cell.strip().lower()) if field in STATE_FIELDS else None
    return click.style(cell, fg=colour) if colour else cell


def _flatten(item: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted path and text of each nested field. A list of objects has one line for each."""
    for field, value in item.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{field}.")
        elif isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
            yield prefix + field, "\n".join(map(_format_on_one_line, value))
        else:
            yield prefix + field, text.format_value(field, value)


def _format_on_one_line(item: dict[str, Any]) -> str:
    return ", ".join(f"{path}: {value}" for path, value in _flatten(item) if value)
