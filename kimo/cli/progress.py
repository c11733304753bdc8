"""Progress, on standard error. Work that ends soon shows none, and so never imports rich."""

import sys
import threading
from contextlib import suppress

from kimo.cli import output, text

TERMINAL_DELAY_S = 0.4
FRAME_S = 0.1
LINE_EVERY_S = 3


class Progress:
    """A spinner or a bar on a terminal. Elsewhere, a line now and then."""

    def __init__(self, message: str) -> None:
        self.message = message
        self.done_bytes = 0
        self.total_bytes: int | None = None
        self._ended = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True)

    def __enter__(self) -> "Progress":
        self._painter.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._painter.join()

    def __str__(self) -> str:
        total = f" of {text.size(self.total_bytes)}" if self.total_bytes else ""
        amount = f" ({text.size(self.done_bytes)}{total})" if self.done_bytes else ""
        return text.printable(self.message + amount)

    def _paint(self) -> None:
        with suppress(OSError):  # Nobody is reading.
            self._animate() if sys.stderr.isatty() else self._write_lines()

    def _write_lines(self) -> None:
        said = ""
        while not self._ended.wait(LINE_EVERY_S):
            if str(self) != said:
                output.note(said := str(self))

    def _animate(self) -> None:
        if self._ended.wait(TERMINAL_DELAY_S):
            return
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
            while not self._ended.wait(FRAME_S):
                display.update(task, description=str(self), total=self.total_bytes, completed=self.done_bytes)
