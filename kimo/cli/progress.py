"""Progress, on standard error. Work that ends quickly shows none, and so never imports rich."""

import sys
import threading
from contextlib import suppress

from kimo.cli import output, text

TERMINAL_DELAY_S = 0.4
FRAME_INTERVAL_S = 0.1
LINE_INTERVAL_S = 3


class ProgressBar:
    """A context manager whose thread shows `message` and the byte counts, which the caller may update.

    On a terminal it draws a spinner and a bar. Elsewhere it prints a line every few seconds.
    """

    def __init__(self, message: str) -> None:
        self.message = message
        self.done_bytes = 0
        self.total_bytes: int | None = None
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._show_until_finished, daemon=True)

    def __enter__(self) -> "ProgressBar":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._thread.join()

    def __str__(self) -> str:
        total = f" of {text.format_size(self.total_bytes)}" if self.total_bytes else ""
        amount = f" ({text.format_size(self.done_bytes)}{total})" if self.done_bytes else ""
        return text.escape_controls(self.message + amount)

    def _show_until_finished(self) -> None:
        """Print the status whenever it has changed, or on a terminal, animate it after a short delay."""
        with suppress(OSError):  # Standard error has no reader.
            if not sys.stderr.isatty():
                last_line = ""
                while not self._finished.wait(LINE_INTERVAL_S):
                    if str(self) != last_line:
                        output.note(last_line := str(self))
            elif not self._finished.wait(TERMINAL_DELAY_S):
                self._animate()

    def _animate(self) -> None:
        """Draw a spinner and a bar until the work has finished, and then erase them."""
        from rich import console, progress

        with progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(20),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as display:
            task = display.add_task(str(self), total=None)
            while not self._finished.wait(FRAME_INTERVAL_S):
                display.update(task, description=str(self), total=self.total_bytes, completed=self.done_bytes)
