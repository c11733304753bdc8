"""Reading and writing variables in the format of a .env file. No message shows a value."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

# This module is undocumented. The public dotenv_values() logs and skips a bad line, so it would lose secrets.
from dotenv.parser import parse_stream

from kimo.core.app_files.errors import InvalidFile
from kimo.core.app_files.notes import NoteWriter
from kimo.core.app_files.text_files import decode

NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# A .env that was written for a laptop often has these.
SET_BY_KIMO = ("HOST", "PORT")
NEEDS_NO_QUOTES = re.compile(r"[\w@%+=:,./-]*")
ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})


def read_variables(paths: Iterable[Path], note: NoteWriter) -> dict[str, str]:
    """Return the variables of the files, except HOST and PORT. Raise InvalidFile for an invalid line.

    A later value overrides an earlier one, and `$` is not expanded.
    """
    variables = {}
    for path in paths:
        for line, name, value in _parse_lines(path.read_bytes(), str(path)):
            if name in SET_BY_KIMO:
                note(f"{path}, line {line}: {name} is left out, because Kimo sets it.")
            else:
                variables[name] = value
    return variables


def parse_variables(text: str | bytes, name: str) -> dict[str, str]:
    """Return every variable in typed text, or in the bytes of an uploaded file. Messages call it `name`.

    A later value overrides an earlier one, and `$` is not expanded. Raise InvalidFile for an invalid line.
    """
    return {variable: value for _, variable, value in _parse_lines(text, name)}


def format_variables(variables: Mapping[str, str]) -> str:
    """Return a NAME=value line for each variable, quoted so that `parse_variables` gives the same values."""
    return "".join(f"{name}={_quote(value)}\n" for name, value in variables.items())


def _quote(value: str) -> str:
    return value if NEEDS_NO_QUOTES.fullmatch(value) else f'"{value.translate(ESCAPES)}"'


def _parse_lines(content: str | bytes, filename: str) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, name and value of each variable. Raise InvalidFile for an invalid line."""
    for binding in parse_stream(io.StringIO(decode(content, filename))):
        text = binding.original.string  # It begins with any blank lines above the variable.
        line = binding.original.line + text.removesuffix(text.lstrip()).count("\n")
        if binding.error or (binding.key and (binding.value is None or not NAME.fullmatch(binding.key))):
            raise InvalidFile(f"{filename}, line {line}: Write NAME=value, and close every quote.")
        if binding.key and binding.value is not None:
            yield line, binding.key, binding.value
