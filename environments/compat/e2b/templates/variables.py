"""Expands `$NAME` in the values of `set_envs` and in paths. Nothing else in them has a meaning."""

import re
import shlex

from kimo.core.errors import Invalid

MAX_BYTES = 24 * 2**10
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
REFERENCE = re.compile(rf"\$(?:({NAME.pattern})|\{{({NAME.pattern})\}})")

Value = list[str]
"""Plain text at the even indexes, and between those the names of variables that only the image knows."""


def expand(text: str, variables: dict[str, Value]) -> Value:
    """Return the text with each of `variables` filled in. Raises Invalid if that makes it too long."""
    value, position, size = [""], 0, len(text)
    for match in REFERENCE.finditer(text):
        name = match[1] or match[2]
        first, *rest = known = variables.get(name, ["", name, ""])
        if (size := size + sum(len(part) + 1 for part in known)) > MAX_BYTES:
            raise Invalid(f"With its variables filled in, a value is over {MAX_BYTES // 2**10} KiB.")
        value[-1] += text[position : match.start()] + first
        value += rest
        position = match.end()
    value[-1] += text[position:]
    return value


def to_shell(value: Value, *, keeps_unset: bool = False) -> str:
    """Return the value as one word for the shell. With `keeps_unset`, an unset `$NAME` stays as written."""
    reference = '"${{{0}-\\${0}}}"' if keeps_unset else '"${{{0}-}}"'
    words = (reference.format(part) if index % 2 else shlex.quote(part) for index, part in enumerate(value))
    return "".join(words)


def to_exports(variables: dict[str, Value]) -> str:
    """Return a line of shell that exports the variables. Raises Invalid if it is too long."""
    line = "export " + " ".join(f"{name}={to_shell(value)}" for name, value in variables.items())
    if len(line.encode()) > MAX_BYTES:
        raise Invalid(f"A build's variables can be {MAX_BYTES // 2**10} KiB in all.")
    return line if variables else ""
