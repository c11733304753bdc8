"""Results go to standard output, as text or as JSON. All else goes to standard error."""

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
LEAST_LAST_COLUMN = 24


def note(message: str) -> None:
    click.echo(text.printable(message), err=True)


def as_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def table(rows: Sequence[dict[str, Any]], columns: Sequence[str], *, cuts: bool = True) -> None:
    """Only the last column is ever cut, and only on a terminal, so that an id can always be copied."""
    if wants_json():
        return as_json(rows)
    from rich.cells import cell_len, set_cell_size

    *columns, last = [name for name in columns if not rows or any(name in row for row in rows)]
    lines = [[name.removesuffix("_at").removesuffix("_s").upper() for name in [*columns, last]]]
    lines += [[_cell(name, row.get(name)) for name in [*columns, last]] for row in rows]
    widths = [max(cell_len(line[index]) for line in lines) for index in range(len(columns))]
    room = max(shutil.get_terminal_size().columns - sum(widths) - len(GAP) * len(widths), LEAST_LAST_COLUMN)
    for *cells, end in lines:
        if cuts and sys.stdout.isatty() and cell_len(end) > room:
            end = set_cell_size(end, room - 1) + "…"
        padded = [
            _coloured(name, set_cell_size(cell, width))
            for name, cell, width in zip(columns, cells, widths, strict=True)
        ]
        click.echo(click.style(GAP.join([*padded, end]), bold=cells == lines[0][:-1] or None))
    return None


def details(item: dict[str, Any]) -> None:
    """A line for each field that has a value."""
    if wants_json():
        return as_json(item)
    fields = [(text.printable(path), value) for path, value in _flatten(item) if value]
    width = max(len(path) for path, _ in fields)
    for path, value in fields:
        for index, line in enumerate(value.splitlines()):
            label = click.style(("" if index else path).ljust(width), bold=True)
            click.echo(label + GAP + _coloured(path, text.printable(line.expandtabs())))
    return None


def _cell(field: str, value: Any) -> str:
    if value and field.endswith("_at"):
        return text.from_now(value)
    if value and field == "digest":
        return value.removeprefix("sha256:")[:12]
    if value and field in ("cost", "amount"):
        return f"{Decimal(value):.4f}"
    return text.printable(text.written(field, value)) or "-"


def _coloured(field: str, cell: str) -> str:
    colour = COLOURS.get(cell.strip().lower()) if field in STATE_FIELDS else None
    return click.style(cell, fg=colour) if colour else cell


def _flatten(item: dict[str, Any], above: str = "") -> Iterator[tuple[str, str]]:
    for field, value in item.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{above}{field}.")
        elif isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
            yield above + field, "\n".join(map(_in_brief, value))
        else:
            yield above + field, text.written(field, value)


def _in_brief(item: dict[str, Any]) -> str:
    return ", ".join(f"{path}: {value}" for path, value in _flatten(item) if value)
