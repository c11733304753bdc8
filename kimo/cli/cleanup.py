"""Objects that a command creates for its own use, and deletes however the command ends."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from kimo.cli import output
from kimo.cli.client import Api, Json
from kimo.cli.errors import ApiResponseError, CliError
from kimo.cli.progress import ProgressBar

SIGNALS_TO_FORCE_EXIT = 3


@contextmanager
def temporary_object(api: Api, collection: str, body: Json, *, delete_from: str = "") -> Iterator[Json]:
    """POST to `collection`, yield the new object, and then delete it from there, or from `delete_from`.

    SIGINT, SIGTERM and SIGHUP end the block with SystemExit. They interrupt the POST or the DELETE only
    once SIGNALS_TO_FORCE_EXIT have arrived. This must run in the main thread.
    """
    received: list[int] = []
    is_interruptible = False

    def on_signal(signum: int, _: object) -> None:
        """Record the signal, and exit if the caller's block is running or the user keeps signalling."""
        nonlocal is_interruptible
        received.append(signum)
        if is_interruptible or len(received) >= SIGNALS_TO_FORCE_EXIT:
            is_interruptible = False
            raise SystemExit(128 + signum)

    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    signals = [signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])]
    previous_handlers = {signum: signal.signal(signum, on_signal) for signum in signals}
    try:
        created = api.call("POST", collection, body)
        try:
            is_interruptible = True
            if not received:
                yield created
        finally:
            is_interruptible = False
            _delete_or_warn(api, f"{delete_from or collection}/{created['id']}")
    finally:
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
        if received:
            raise SystemExit(128 + received[0])


def _delete_or_warn(api: Api, path: str) -> None:
    """Delete the object at `path`. If that fails, print a warning, unless the object has already ended."""
    try:
        with ProgressBar(f"Removing {path}"):
            api.call_with_retry("DELETE", path)
    except CliError as error:
        if not (isinstance(error, ApiResponseError) and error.status in (404, 409)):
            output.note(f"Could not remove {path}. {error.message}")
