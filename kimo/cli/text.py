"""Formatting values for people. Tenants and their workloads write many of them, so controls are escaped."""

import json
import re
import shlex
from datetime import UTC, datetime
from typing import Any

# Controls, lone surrogates, line and paragraph separators, and the marks that reverse the direction of text.
UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")
UNSAFE_IN_LOGS = re.compile(r"\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]")
TIME_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def escape_controls(text: str) -> str:
    """Return the text on one line, with a backslash escape for each character that a terminal would obey."""
    return UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_log(text: str) -> str:
    """Return log text with its control characters escaped, except for colours, tabs and line ends."""
    return UNSAFE_IN_LOGS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_value(field: str, value: Any) -> str:
    """Return an API value as text. The field's name tells whether it is a size, a duration or a command."""
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int() if field.endswith("_bytes"):
            return format_size(value)
        case int() | float() if field.endswith(("_s", "ttl", "ttl_override")):
            return format_duration(value)
        case ["sh", "-c", script] if field in ("command", "setup"):
            return script
        case list() if all(isinstance(each, str) for each in value):
            return shlex.join(value) if field in ("command", "setup") else ", ".join(value)
        case list() | dict():
            return json.dumps(value, ensure_ascii=False)
    return str(value)


def format_size(byte_count: float) -> str:
    """Return a number of bytes in the largest binary unit that fits, such as "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if byte_count < 1024:
            return f"{round(byte_count, 1):g} {unit}"
        byte_count /= 1024
    return f"{round(byte_count, 1):g} TiB"


def format_duration(seconds: float, *, max_units: int = 4) -> str:
    """Return a duration such as "1h30m", cut to its `max_units` largest units."""
    remainder, parts = round(seconds), []
    for unit, length in TIME_UNITS.items():
        count, remainder = divmod(remainder, length)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts[:max_units]) or "0s"


def format_relative_time(timestamp: str) -> str:
    """Return an ISO 8601 timestamp relative to now, such as "in 5m" or "2d ago"."""
    seconds = (datetime.fromisoformat(timestamp) - datetime.now(UTC)).total_seconds()
    duration = format_duration(abs(seconds), max_units=1)
    return f"in {duration}" if seconds > 0 else f"{duration} ago"
