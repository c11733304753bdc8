"""Values as people read them. Tenants and their workloads wrote many, so none may steer a terminal."""

import json
import re
import shlex
import unicodedata
from datetime import UTC, datetime
from typing import Any

# Controls, halves of surrogate pairs, line separators; and the marks that reverse the direction of text.
UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")
REVERSING = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
ALL_BUT_COLOURS_AND_SPACE = re.compile(r"\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]")
TIME_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def printable(text: str) -> str:
    """On one line, with an escape in place of what a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(
        ascii(each)[1:-1] if each in REVERSING or unicodedata.category(each) in UNPRINTABLE else each
        for each in text
    )


def printable_log(text: str) -> str:
    return ALL_BUT_COLOURS_AND_SPACE.sub(lambda found: ascii(found[0])[1:-1], text)


def written(field: str, value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case int() if field.endswith("_bytes"):
            return size(value)
        case int() | float() if field.endswith(("_s", "ttl", "ttl_override")):
            return duration(value)
        case ["sh", "-c", script] if field in ("command", "setup"):
            return script
        case list() if all(isinstance(each, str) for each in value):
            return shlex.join(value) if field in ("command", "setup") else ", ".join(value)
        case list() | dict():
            return json.dumps(value, ensure_ascii=False)
    return str(value)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        if count < 1024:
            break
        count /= 1024
    return f"{round(count, 1):g} {unit}"


def duration(seconds: float, *, units: int = 4) -> str:
    left, parts = round(seconds), []
    for unit, length in TIME_UNITS.items():
        count, left = divmod(left, length)
        parts += [f"{count}{unit}"] if count else []
    return "".join(parts[:units]) or "0s"


def from_now(moment: str) -> str:
    seconds = (datetime.fromisoformat(moment) - datetime.now(UTC)).total_seconds()
    span = duration(abs(seconds), units=1)
    return f"in {span}" if seconds > 0 else f"{span} ago"
