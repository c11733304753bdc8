"""Reading files of variables, such as .env, for `secret_env`. No message shows a value."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

# This module is undocumented. The public dotenv_values() logs and skips a bad line, so it would lose secrets.
from dotenv.parser import parse_stream

from kimo.cli import output
from kimo.cli.errors import CliError
from kimo.cli.text_files import read_text

NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# A .env that was written for a laptop often has these.
SET_BY_KIMO = ("HOST", "PORT")


def read_variables(paths: Iterable[Path]) -> dict[str, str]:
    """Return the variables of the files, except HOST and PORT. Raise CliError for an invalid line.

    A later value overrides an earlier one, and `$` is not expanded.
    """
    variables = {}
    for path in paths:
        for binding in parse_stream(io.StringIO(read_text(path))):
            text = binding.original.string  # It begins with any blank lines above the variable.
            line = binding.original.line + text.removesuffix(text.lstrip()).count("\n")
            if binding.error or (binding.key and (binding.value is None or not NAME.fullmatch(binding.key))):
                raise CliError(f"{path}, line {line}: Write NAME=value, and close every quote.")
            if binding.key in SET_BY_KIMO:
                output.note(f"{path}, line {line}: {binding.key} is left out, because Kimo sets it.")
            elif binding.key and binding.value is not None:
                variables[binding.key] = binding.value
    return variables
