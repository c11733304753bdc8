"""What a line of the log holds, in every process. The node and the meter use it without Django."""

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
# Kimo logs none of these. A library's message or an exception's text might.
SECRETS = [
    re.compile(r"(\b(?:kimo|meter|whsec|[rs]k_live|[rs]k_test)_)[\w+/=]{24,}"),
    re.compile(r"((?:/|%2F)admin(?:/|%2F)password(?:/|%2F))\S+", re.IGNORECASE),
    re.compile(r"([?&][\w-]{0,30}(?:token|signature|key|secret|password)=)[^\s&'\"]+", re.IGNORECASE),
    re.compile(r"(://)[^\s/]+(?=@)"),
]

process = "kimo"
_context: ContextVar[dict[str, Any]] = ContextVar("logs")


def begin(name: str, configuration: dict[str, Any]) -> None:
    """Name this process, and send to the log what Python would write past it."""
    global process
    process = name
    logging.config.dictConfig(configuration)

    def crashed(kind: Any, error: Any, traceback: Any, *_: object) -> None:
        if not issubclass(kind, SystemExit):
            logging.getLogger("kimo").critical("Nothing caught this", exc_info=(kind, error, traceback))

    sys.excepthook = crashed
    threading.excepthook = lambda failure: crashed(*failure)
    logging.captureWarnings(True)


@contextmanager
def about(**facts: Any) -> Iterator[None]:
    """Each line of this task or thread has them, until the block ends."""
    token = _context.set(facts)
    try:
        yield
    finally:
        _context.reset(token)


def note(**facts: Any) -> None:
    """Add to those of the block that this is in."""
    _context.get({}).update(facts)


def fields(**facts: Any) -> dict[str, Any]:
    """The `extra` of one line. No other is written: libraries put whole requests there."""
    return {"facts": facts}


def request_id() -> str | None:
    return _context.get({}).get("request_id")


def request_id_from(offered: str) -> str:
    return offered if REQUEST_ID.fullmatch(offered) else secrets.token_hex(16)


def scrubbed(text: str) -> str:
    for secret in SECRETS:
        text = secret.sub(r"\1***", text)
    return text


class Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message, facts, traceback = self.parts(record)
        words = [self.formatTime(record), record.levelname, process, f"{record.name}:", message]
        for name, value in facts.items():
            words.append(f"{name}={value if PLAIN.fullmatch(str(value)) else json.dumps(str(value))}")
        return " ".join(words) + (traceback and f"\n{traceback}")

    def parts(self, record: logging.LogRecord) -> tuple[str, dict[str, Any], str]:
        message = scrubbed(record.getMessage())
        facts = {"object_id": find_id(message), **_context.get({}), **getattr(record, "facts", {})}
        known = {
            name: scrubbed(value) if isinstance(value, str) else value
            for name, value in facts.items()
            if value not in (None, "")
        }
        return message, known, scrubbed(self.formatException(record.exc_info)) if record.exc_info else ""


class Json(Text):
    def format(self, record: logging.LogRecord) -> str:
        message, facts, traceback = self.parts(record)
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": process,
            "logger": record.name,
            "message": message,
        }
        return json.dumps(line | facts | ({"traceback": traceback} if traceback else {}), default=str)
