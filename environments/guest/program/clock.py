"""Time that stands still while the pod is paused, so that a pause uses up no process's timeout."""

import time


class Clock:
    def __init__(self) -> None:
        # One value, so that another thread never reads half of a change.
        self._state: tuple[float, float | None] = (0, None)

    def now(self) -> float:
        lost, stopped_at = self._state
        return (stopped_at or time.monotonic()) - lost

    def set_stopped(self, is_stopped: bool) -> None:
        now = time.monotonic()
        self._state = (now - self.now(), now if is_stopped else None)


clock = Clock()
