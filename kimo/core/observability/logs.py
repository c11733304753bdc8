"""Log formatting and context for every process. The node and the meter use it without Django."""

import json
import logging.config
import re
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from kimo.core.db.ids import find_id

REQUEST_ID = re.compile(r"[\w.:=+/@-]{1,128}", re.ASCII)
PLAIN = re.compile(r"[!#-~]+")
# Kimo itself logs no secrets, but a library's message or an exception's text might hold one.
SECRETS = [
    re.compile(r"(\b(?:kimo|meter|whsec|[rs]k_live|[rs]k_test)_)[\w+/=]{24,}"),
    re.compile(r"((?:/|%2F)admin(?:/|%2F)password(?:/|%2F))\S+", re.IGNORECASE),
    re.compile(r"([?&][\w-]{0,30}(?:token|signature|key|secret|password)=)[^\s&'\"]+", re.IGNORECASE),
    re.compile(r"(://)[^\s/]+(?=@)"),
]

process = "kimo"
_context: ContextVar[dict[str, Any]] = ContextVar("logs")


def configure(name: str, configuration: dict[str, Any]) -> None:
    """Configure logging under this process's name, and log uncaught exceptions and warnings too."""
    global process
    process = name
    logging.config.dictConfig(configuration)

    def log_uncaught(kind: Any, error: Any, traceback: Any, *_: object) -> None:
        if not issubclass(kind, SystemExit):
            logging.getLogger("kimo").critical("Uncaught exception", exc_info=(kind, error, traceback))

    sys.excepthook = log_uncaught
    threading.excepthook = lambda failure: log_uncaught(*failure)
    logging.captureWarnings(True)


@contextmanager
def context(**values: Any) -> Iterator[None]:
    """Put these fields, in place of any outer ones, on each line that is logged in the block."""
    token = _context.set(values)
    try:
        yield
    finally:
        _context.reset(token)


def add_context(**values: Any) -> None:
    """Add fields to the enclosing log context, if there is one."""
    _context.get({}).update(values)


def fields(**values: Any) -> dict[str, Any]:
    """Return an `extra` that adds fields to one line. Other extras are ignored: some hold whole requests."""
    return {"kimo_fields": values}


def request_id() -> str | None:
    """Return the id of the request that the current code is working for, or None."""
    return _context.get({}).get("request_id")


def choose_request_id(offered: str) -> str:
    """Return the request id that the client offered if it is well formed, and otherwise a new one."""
    return offered if REQUEST_ID.fullmatch(offered) else secrets.token_hex(16)


def redact(text: str) -> str:
    """Return the text with API keys, tokens, password links and URL credentials replaced by ***."""
    for secret in SECRETS:
        text = secret.sub(r"\1***", text)
    return text


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message, values, traceback = self.parts(record)
        words = [self.formatTime(record), record.levelname, process, f"{record.name}:", message]
        for name, value in values.items():
            words.append(f"{name}={value if PLAIN.fullmatch(str(value)) else json.dumps(str(value))}")
        return " ".join(words) + (f"\n{traceback}" if traceback else "")

    def parts(self, record: logging.LogRecord) -> tuple[str, dict[str, Any], str]:
        """Return the record's message, its non-empty fields and its traceback, all with secrets redacted."""
        message = redact(record.getMessage())
        values = {"object_id": find_id(message), **_context.get({}), **getattr(record, "kimo_fields", {})}
        known = {
            name: redact(value) if isinstance(value, str) else value
            for name, value in values.items()
            if value not in (None, "")
        }
        return message, known, redact(self.formatException(record.exc_info)) if record.exc_info else ""


class JsonFormatter(TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        message, values, traceback = self.parts(record)
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": process,
            "logger": record.name,
            "message": message,
        }
        return json.dumps(line | values | ({"traceback": traceback} if traceback else {}), default=str)
