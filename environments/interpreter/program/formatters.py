"""Adds forms that programs can read to IPython's results: tables, charts and JSON."""

from __future__ import annotations

import importlib
import json
import math
import sys
import warnings
from contextlib import suppress
from typing import Any

from IPython.core.formatters import BaseFormatter

from .frames import CHART_TYPE, TABLE_TYPE

MAX_TABLE_CELLS = 100_000
MAX_JSON_VALUES = 100_000
MAX_JSON_DEPTH = 32


class TableFormatter(BaseFormatter):
    format_type: Any = TABLE_TYPE

    def __call__(self, value: Any) -> dict[str, Any] | None:
        with suppress(Exception):  # Its other forms are still worth showing.
            return _to_table(value) if _is_instance(value, "pandas", "DataFrame") else None
        return None


class ChartFormatter(BaseFormatter):
    format_type: Any = CHART_TYPE

    def __call__(self, value: Any) -> dict[str, Any] | None:
        return _to_chart(value) if _is_instance(value, "matplotlib.figure", "Figure") else None


def register(shell: Any) -> None:
    """Add the formatters to an IPython shell."""
    display = shell.display_formatter
    for formatter in (TableFormatter(parent=display), ChartFormatter(parent=display)):
        display.formatters[formatter.format_type] = formatter
    for container in (dict, list):
        display.formatters["application/json"].for_type(container, _to_json)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Return whether the value is of a module's class, without importing the module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _to_table(frame: Any) -> dict[str, Any]:
    """Return the columns, the index and the rows of a data frame, up to MAX_TABLE_CELLS."""
    shown = frame.iloc[: MAX_TABLE_CELLS // max(len(frame.columns), 1)]
    return {
        "columns": [str(name) for name in frame.columns],
        "index": [_to_cell(label) for label in shown.index],
        "rows": [[_to_cell(value) for value in row] for row in shown.itertuples(index=False, name=None)],
        "total_rows": len(frame),
    }


def _to_cell(value: Any) -> Any:
    """Return a table's value as JSON has it: None if it is missing, and text if JSON has no such type."""
    pandas = sys.modules["pandas"]
    if pandas.api.types.is_scalar(value) and pandas.isna(value):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    try:
        return _to_plain(value, 0, [MAX_JSON_VALUES])
    except ValueError:
        return str(value)


def _to_chart(figure: Any) -> dict[str, Any] | None:
    """Return the data that a figure shows, if the package e2b-charts is installed and can extract it."""
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        chart = importlib.import_module("e2b_charts").chart_figure_to_dict(figure)
        return json.loads(json.dumps(chart, default=_to_chart_value), parse_constant=lambda _: None) or None
    return None


def _to_chart_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(getattr(value, "value", value))


def _to_json(container: Any) -> Any:
    """Return a list or a dict as JSON has it, or None if it is too large or JSON cannot hold it."""
    if hasattr(container, "_repr_json_"):
        return container._repr_json_()
    with suppress(ValueError):
        return _to_plain(container, 0, [MAX_JSON_VALUES])
    return None


def _to_plain(value: Any, depth: int, budget: list[int]) -> Any:
    """Return the value in JSON's own types. Raises ValueError if it has others, or exceeds the budget."""
    budget[0] -= 1
    if budget[0] < 0 or depth > MAX_JSON_DEPTH:
        raise ValueError
    if type(value).__module__ == "numpy" and getattr(value, "size", math.inf) <= budget[0]:
        value = value.tolist()
    if value is None or isinstance(value, str) or (isinstance(value, int) and value.bit_length() < 1000):
        return value
    if isinstance(value, float) and not math.isinf(value):
        return None if math.isnan(value) else value
    if isinstance(value, dict):
        return {str(key): _to_plain(each, depth + 1, budget) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_plain(each, depth + 1, budget) for each in value]
    raise ValueError
