import json
import logging
from contextlib import contextmanager

from kimo.core.observability import logs


@contextmanager
def captured_logs():
    """Yield a list that collects this process's log records from level INFO up, as parsed JSON."""
    lines, handler, own = [], logging.Handler(), logging.getLogger("kimo")
    handler.emit = lambda record: lines.append(json.loads(logs.JsonFormatter().format(record)))
    level = own.level
    own.setLevel(logging.INFO)
    logging.root.addHandler(handler)
    try:
        yield lines
    finally:
        logging.root.removeHandler(handler)
        own.setLevel(level)
