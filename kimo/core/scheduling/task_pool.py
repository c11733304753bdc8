"""The pool of threads that Kimo's Celery workers run tasks on."""

from typing import Any

from celery.concurrency import thread

from kimo.core.scheduling.fairness import FairExecutor, working_for


class FairTaskPool(thread.TaskPool):
    """Runs tenants' tasks in turns. tests/kimo/test_private_apis.py pins what it needs of Celery."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.executor = FairExecutor(self.limit)

    def on_apply(self, target: Any, args: Any = None, *others: Any, **options: Any) -> Any:
        """Queue the task for the tenant that its message's headers name."""
        _name, _id, headers, *_ = args
        with working_for(headers.get("tenant") or ""):
            return super().on_apply(target, args, *others, **options)
