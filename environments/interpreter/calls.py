"""Builds the commands that send the interpreter's program to a pod, with a request for it."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from environments.interpreter.program import contexts

BOOTSTRAP = (
    "import json, sys; request = json.loads(sys.stdin.buffer.readline()); "
    "exec(request['sources']['bootstrap.py']); main(request)"
)
ARGV = ["python3", "-I", "-S", "-c", BOOTSTRAP]
NEEDS_PYTHON = "Code needs python3, which the template's image does not have"
CONTEXT_NAME = re.compile(r"[a-z0-9][a-z0-9_.+-]{0,63}")
LANGUAGE_NAME = re.compile(r"[a-z][a-z0-9_.+-]{0,31}")
LANGUAGE_ALIASES = {
    **dict.fromkeys(("py", "python3"), "python"),
    **dict.fromkeys(("sh", "shell"), "bash"),
    "js": "javascript",
    "ts": "typescript",
}


def encode(call: str, code: str = "", **arguments: Any) -> bytes:
    """Return the standard input for ARGV: a line with the program and the request, and then the code."""
    request = {"call": call, **arguments, "sources": read_sources(), "version": _version()}
    return json.dumps(request).encode() + b"\n" + code.encode()


def choose_context(name: str, language: str) -> tuple[str, str]:
    """Return the context that a cell runs in, and its language, which is "" if only the pod knows it.

    Each language has a default context of its own, and the name "default" means that one.
    """
    if name in ("", contexts.DEFAULT):
        name = contexts.default_name(language or contexts.DEFAULT_LANGUAGE)
    return name, language or contexts.default_language(name)


@cache
def read_sources() -> dict[str, str]:
    """Return the source of each of the program's files, by its name."""
    return {path.name: path.read_text() for path in sorted(Path(contexts.__file__).parent.glob("*.py"))}


@cache
def _version() -> str:
    return hashlib.sha256(json.dumps(read_sources()).encode()).hexdigest()[:12]
