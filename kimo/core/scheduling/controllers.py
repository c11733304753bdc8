"""The one way to schedule background work: an app registers a Controller in its `controllers` module."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple
from weakref import WeakValueDictionary

from celery import shared_task
from django.db import transaction
from django.db.models import Expression, F, QuerySet
from django.utils import timezone
from django.utils.module_loading import import_string
from kombu.exceptions import OperationalError

from kimo.core.db.connections import suppress_outages
from kimo.core.observability import logs
from kimo.core.observability.heartbeats import WORKER
from kimo.core.scheduling import deadlines
from kimo.core.scheduling.backoff import Backoff
from kimo.core.scheduling.concurrency import ConcurrencyLimit, ConcurrencyLimitReached
from kimo.core.scheduling.queues import QUEUES

log = logging.getLogger(__name__)


class Deadline(NamedTuple):
    """Each of `rows` needs work at the time `at`, less `lead`. An index should order the rows by `at`."""

    rows: QuerySet
    at: Expression | F = F("due_at")
    lead: timedelta = timedelta()


@dataclass(frozen=True, kw_only=True)
class Controller:
    """Says which rows are due, what reconciles one, in which process, and with what back-off."""

    name: str
    reconcile: Callable[[str, str], object]
    """Takes a key and an actor, and does what the rows call for. It may run twice, late or concurrently."""
    process: str = WORKER
    """The courier is for calls to others' servers and the porter for slow work, so neither delays a start."""

    rows: QuerySet | None = None
    """The tick queues a reconcile for each of these whose `due_at` has passed."""
    key: str = "pk"
    """The column that names what to reconcile. Rows with the same value are reconciled together."""
    claims: bool = True
    """Whether the tick postpones those rows by CLAIM_TIMEOUT. If not, they stay due until work ends that."""
    backoff: Backoff | None = None
    """With one, a reconcile runs only for a due row, which it first postpones by a delay that fits its age.

    So an attempt is made once, and the next is already scheduled if this one fails or its process dies.
    """
    polled: QuerySet | None = None
    """Rows that wait for a pod event. While the watcher is down, every tick queues them."""
    limit: ConcurrencyLimit | None = None
    """Bounds the reconciles that one process runs at once. Those that get no slot stay due."""
    every_s: float | None = None
    """For work that has no rows: beat queues a reconcile this often, with an empty key."""

    deadlines: Sequence[Deadline] = ()
    apply_deadlines: Callable[[str], None] = lambda actor: None
    """Makes the transitions whose `deadlines` have passed, without calling the runtime.

    The tick and the watcher call it themselves, since a task could wait behind many starts.
    """


registry: dict[str, Controller] = {}


def register(controller: Controller) -> None:
    registry[controller.name] = controller


def lazy(path: str) -> Callable[[str, str], object]:
    """Return a reconcile function that imports the one at `path` when called, which saves memory."""
    return lambda key, actor: import_string(path)(key, actor)


@shared_task
def reconcile(name: str, key: str = "", actor: str = "") -> bool:
    """Run a controller's reconcile in this process. Returns False if an outage or a limit stopped it."""
    controller = registry[name]
    logs.add_context(task=name)
    slot = controller.limit.acquire(key) if controller.limit else nullcontext()
    with suppress_outages(key or name), suppress(ConcurrencyLimitReached), slot:
        if _begin_attempt(controller, key):
            controller.reconcile(key, actor or controller.process)
        return True
    return False


def reconcile_or_enqueue(name: str, key: str, actor: str) -> bool:
    """Run a worker's reconcile at once, or queue that of another process. Returns as `reconcile` does."""
    if registry[name].process == WORKER:
        return reconcile(name, key, actor)
    enqueue_reconcile(name, key)
    return True


# Only Django's list of commit hooks keeps a value alive, so a rollback also removes it from here.
_awaiting_commit: WeakValueDictionary[tuple[object, ...], Callable[[], None]] = WeakValueDictionary()


def enqueue_reconcile(name: str, key: str = "", actor: str = "") -> None:
    """Queue a reconcile when the transaction commits, once. It never raises: the row is due in any case."""
    entry = (threading.get_ident(), name, key, actor)

    def publish() -> None:
        _awaiting_commit.pop(entry, None)
        try:
            reconcile.apply_async((name, key, actor), queue=QUEUES[registry[name].process])
        except OperationalError as error:
            log.warning("Could not queue %s, so it waits for the tick: %s", key or name, error)
        except Exception:
            log.exception("Could not queue %s", key or name)

    if _awaiting_commit.setdefault(entry, publish) is publish:
        transaction.on_commit(publish)


def _begin_attempt(controller: Controller, key: str) -> bool:
    """Claim the row if the controller has a back-off, and return whether the reconcile may run."""
    if controller.backoff is None or controller.rows is None:
        return True
    row, now = controller.rows.filter(pk=key), timezone.now()
    age = now - (row.values_list("created_at", flat=True).first() or now)
    return bool(deadlines.claim_due(row, now + controller.backoff.delay_after(age)))
