import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

log = logging.getLogger(__name__)


class WorkQueue:
    """Runs `work(*key)` on a few threads. A burst for one key becomes one run, begun after its last call.

    Work that returns False was cut short, and runs again at the next `retry`.
    """

    def __init__(self, work: Callable[..., bool], threads: int) -> None:
        self._work = work
        self._threads = ThreadPoolExecutor(threads)
        self._lock = threading.Lock()
        self._again: dict[tuple[str, ...], bool] = {}
        self._unfinished: set[tuple[str, ...]] = set()

    def add(self, *key: str) -> None:
        with self._lock:
            if key not in self._again:
                self._threads.submit(self._run, key)
            self._again[key] = True

    def retry(self) -> None:
        with self._lock:
            keys, self._unfinished = self._unfinished, set()
        for key in keys:
            self.add(*key)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _run(self, key: tuple[str, ...]) -> None:
        while self._take(key):
            try:
                if not self._work(*key):
                    with self._lock:
                        self._unfinished.add(key)
            except Exception:
                log.exception("Work on %s failed", key)

    def _take(self, key: tuple[str, ...]) -> bool:
        with self._lock:
            if self._again.pop(key):
                self._again[key] = False
            return key in self._again
