"""A monotonic clock that stops while the pod is paused, so that a pause uses up no process's timeout."""

import time


class PausableClock:
    def __init__(self) -> None:
        # The seconds spent stopped, and when it stopped. One tuple, so that threads see both change at once.
        self._state: tuple[float, float | None] = (0, None)

    def now(self) -> float:
        """Return the monotonic time in seconds, less all the time for which the clock was stopped."""
        stopped_s, stopped_at = self._state
        return (stopped_at or time.monotonic()) - stopped_s

    def set_stopped(self, is_stopped: bool) -> None:
        """Stop or restart the clock, without changing its reading."""
        now = time.monotonic()
        self._state = (now - self.now(), now if is_stopped else None)


clock = PausableClock()
