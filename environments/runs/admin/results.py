"""Chooses how the console shows each result of a run of code.

A workload wrote them, so none becomes markup. HTML is shown as its source, and SVG only in an <img>, where
a browser neither runs its scripts nor loads what it names.
"""

import base64
import json
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from environments.interpreter.program.frames import TABLE_TYPE

MAX_SHOWN_RESULTS = 50
MAX_SHOWN_ROWS, MAX_SHOWN_COLUMNS = 100, 30
MAX_CELL_CHARACTERS = 200
MAX_TEXT_CHARACTERS = 20_000
SVG_TYPE = "image/svg+xml"
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", SVG_TYPE)
TEXT_TYPES = ("text/markdown", "text/plain", "text/latex", "text/html")
# The plain text of an object that exists only to be displayed, which says nothing.
PLACEHOLDER = "<IPython.core.display."


class DataTable(Struct):
    columns: list[str]
    index: list[Any]
    rows: list[list[Any]]
    total_rows: int


def present(bundle: dict[str, Any]) -> dict[str, Any]:
    """Return the `table`, the `image` or else the `text` that stands for a MIME bundle on a page."""
    with suppress(msgspec.ValidationError):
        return {"table": _present_table(msgspec.convert(bundle.get(TABLE_TYPE), DataTable))}
    texts = {name: value for name, value in bundle.items() if isinstance(value, str)}
    for name in (each for each in IMAGE_TYPES if each in texts):
        with suppress(ValueError):
            image = texts[name].encode() if name == SVG_TYPE else base64.b64decode(texts[name])
            url = f"data:{name};base64,{base64.b64encode(image).decode()}"
            return {"image": url, "text": texts.get("text/plain", "An image")[:MAX_CELL_CHARACTERS]}
    readable = (
        texts[name] for name in TEXT_TYPES if not texts.get(name, PLACEHOLDER).startswith(PLACEHOLDER)
    )
    return {"text": _shorten(next(readable, bundle), MAX_TEXT_CHARACTERS)}


def _present_table(table: DataTable) -> dict[str, Any]:
    """Return the first rows and columns of a table as text, with the size of all of it."""

    def cells(values: list[Any]) -> list[str]:
        return [_shorten(each, MAX_CELL_CHARACTERS) for each in values[:MAX_SHOWN_COLUMNS]]

    labelled = zip(table.index, table.rows[:MAX_SHOWN_ROWS], strict=False)
    rows = [(_shorten(label, MAX_CELL_CHARACTERS), cells(row)) for label, row in labelled]
    return {
        "columns": cells(table.columns),
        "rows": rows,
        "total_rows": table.total_rows,
        "total_columns": len(table.columns),
        "is_cut": len(rows) < table.total_rows or len(table.columns) > MAX_SHOWN_COLUMNS,
    }


def _shorten(value: Any, length: int) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= length else f"{text[:length]}…"
