"""Files of variables, such as .env, for `secret_env`. No message shows a value."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

from dotenv.parser import parse_stream

from kimo.cli import output
from kimo.cli.errors import Failure
from kimo.cli.loose import read_text

NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# A .env that is made for a laptop often has these.
SET_BY_KIMO = ("HOST", "PORT")


def read(paths: Iterable[Path]) -> dict[str, str]:
    """Return the variables of the files. A later one overrides an earlier, and `$` is not expanded."""
    variables = {}
    for path in paths:
        for binding in parse_stream(io.StringIO(read_text(path))):
            text = binding.original.string
            line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            if binding.error or (binding.key and (binding.value is None or not NAME.fullmatch(binding.key))):
                raise Failure(f"{path}, line {line}: Write NAME=value, and close every quote.")
            if binding.key in SET_BY_KIMO:
                output.note(f"{path}, line {line}: {binding.key} is left out, because Kimo sets it.")
            elif binding.key and binding.value is not None:
                variables[binding.key] = binding.value
    return variables
