import logging
import threading
from collections.abc import Callable

from kimo.core.scheduling.fairness import FairExecutor

log = logging.getLogger(__name__)


class WorkQueue:
    """Runs `work(*key)` on a few threads. A burst for one key becomes one run, begun after its last call.

    Work that returns False was cut short, and runs again at the next `retry`.
    """

    def __init__(self, work: Callable[..., bool], threads: int) -> None:
        self._work = work
        self._threads = FairExecutor(threads)
        self._lock = threading.Lock()
        self._needs_run: dict[tuple[str, ...], bool] = {}
        """Has each key that is queued or running, and whether it was added since its last run began."""
        self._unfinished: set[tuple[str, ...]] = set()

    def add(self, *key: str) -> None:
        """Have the work run for this key. If it is running now, it runs once more afterwards."""
        with self._lock:
            if key not in self._needs_run:
                self._threads.submit(self._run, key)
            self._needs_run[key] = True

    def retry(self) -> None:
        """Add again each key whose work has returned False."""
        with self._lock:
            keys, self._unfinished = self._unfinished, set()
        for key in keys:
            self.add(*key)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _run(self, key: tuple[str, ...]) -> None:
        """Do the key's work until it has not been added again. An exception is logged, and not retried."""
        while self._claim_run(key):
            try:
                if not self._work(*key):
                    with self._lock:
                        self._unfinished.add(key)
            except Exception:
                log.exception("Work on %s failed", key)

    def _claim_run(self, key: tuple[str, ...]) -> bool:
        """Return whether the key needs another run, and mark that as begun. Otherwise forget the key."""
        with self._lock:
            if self._needs_run.pop(key):
                self._needs_run[key] = False
            return key in self._needs_run
