import logging
import os
from typing import Any

from celery import Celery, beat, bootsteps
from kombu.exceptions import OperationalError

from kimo.core.observability import liveness

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "kimo.settings")
os.environ.setdefault("CELERY_SKIP_CHECKS", "1")  # They would load the whole API into a worker.

app = Celery("kimo", task_cls="kimo.core.scheduling.queues:TracedTask")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()  # Threads do not inherit the current app.

log = logging.getLogger(__name__)


class BeatScheduler(beat.Scheduler):
    """Beat's scheduler. Celery does not document the hooks, so tests/kimo/test_private_apis.py pins them."""

    def setup_schedule(self) -> None:
        """Schedule a reconcile for each controller that has an `every_s`."""
        from kimo.core.scheduling import controllers, queues  # Django is set up by now.

        for name, each in controllers.registry.items():
            if each.every_s:
                options = {"expires": 2 * each.every_s, "queue": queues.QUEUES[each.process]}
                task = controllers.reconcile.name
                self.add(name=name, task=task, args=[name], schedule=each.every_s, options=options)

    def adjust(self, n: float, drift: float = 0) -> float:
        """Return the sleep unchanged. Celery would wake 10 ms early and spin, which costs 1% of a core."""
        return n

    def apply_async(self, entry: beat.ScheduleEntry, *args: Any, **options: Any) -> Any:
        """Queue the entry's task. If Redis cannot be reached, log one line and no traceback."""
        try:
            return super().apply_async(entry, *args, **options)
        except beat.SchedulingError as error:
            if not isinstance(error.__context__, OperationalError):
                raise
            log.warning("Could not queue %s, so it waits for its next run: %s", entry.name, error.__context__)
            return None


class LivenessStep(bootsteps.StartStopStep):
    """Marks a worker alive from the timer of its consumer loop, which restarts with each Redis connection."""

    requires = ("celery.worker.consumer.tasks:Tasks",)
    repeating: Any = None

    def start(self, parent: Any) -> None:
        liveness.mark_alive()
        self.repeating = parent.timer.call_repeatedly(5, liveness.mark_alive)

    def stop(self, parent: Any) -> None:
        if self.repeating:
            self.repeating.cancel()
