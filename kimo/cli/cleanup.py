"""What a command makes for its own use is removed however the command ends."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from kimo.cli import output
from kimo.cli.client import Api, Json
from kimo.cli.errors import Failure, Refusal
from kimo.cli.progress import Progress

INSISTENT = 3


@contextmanager
def temporary(api: Api, collection: str, body: Json, *, home: str = "") -> Iterator[Json]:
    """Posts to `collection`, and afterwards deletes from there, or from `home`.

    A signal ends the block, but it waits for those two calls, unless it is sent again and again.
    """
    caught: list[int] = []
    may_end = False

    def on_signal(signum: int, _: object) -> None:
        nonlocal may_end
        caught.append(signum)
        if may_end or len(caught) >= INSISTENT:
            may_end = False
            raise SystemExit(128 + signum)

    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    signals = [signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])]
    handlers = {signum: signal.signal(signum, on_signal) for signum in signals}
    try:
        made = api.call("POST", collection, body)
        try:
            may_end = True
            if not caught:
                yield made
        finally:
            may_end = False
            _remove(api, f"{home or collection}/{made['id']}")
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)
        if caught:
            raise SystemExit(128 + caught[0])


def _remove(api: Api, path: str) -> None:
    try:
        with Progress(f"Removing {path}"):
            api.patiently(lambda: api.call("DELETE", path))
    except Failure as failure:
        has_ended = isinstance(failure, Refusal) and failure.status in (404, 409)
        if not has_ended:
            output.note(f"Could not remove {path}. {failure.message}")
