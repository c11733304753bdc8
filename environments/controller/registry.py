"""The controllers that own pods. The watcher and the sweep find one by the kind in a pod's labels."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from django.db.models import QuerySet

from environments.runtime.pod import Pod
from kimo.core.scheduling import controllers
from kimo.core.scheduling.controllers import Controller

NODE = "node"


@dataclass(frozen=True)
class OwnerSummary:
    """What the pods view says of a pod's owner."""

    name: str
    state: str
    organization: str
    project_name: str
    page: str
    keep_alive: dict[str, float | None] = field(default_factory=dict)


class IdleTimers(Protocol):
    """Keys in Redis that activity extends. A workload is idle once all of its keys have expired."""

    def owner_of(self, key: str, /) -> str | None:
        """Return the id of the workload whose timer the key is, or None if it is not such a timer."""

    def renew_all(self) -> None:
        """Start each missing timer again, because activity may have gone unrecorded while Redis was down."""

    def find_idle(self, ids: Collection[str], /) -> set[str]:
        """Return those of the ids whose timers have all expired."""

    def time_left(self, ids: Collection[str], /) -> dict[str, dict[str, float | None]]:
        """Return the seconds left on each timer, by the workload's id."""


def owner_ids(pods: Collection[Pod]) -> set[str]:
    return {pod.ref.owner.id for pod in pods}


def ids_among(rows: QuerySet) -> Callable[[Collection[str]], set[str]]:
    """Return a function that picks, from some ids, those that are ids of `rows`."""
    return lambda ids: set(rows.filter(pk__in=ids).values_list("pk", flat=True))


@dataclass(frozen=True, kw_only=True)
class PodController(Controller):
    """A controller whose name is the kind in its pods' labels, and whose key is their owner's id."""

    find_drifted: Callable[[Collection[Pod]], Iterable[str]] = owner_ids
    """Takes all of its pods, and returns the keys that the sweep should have reconciled."""
    find_unfinished: Callable[[Collection[str]], set[str]] = lambda ids: set()
    """Returns those of the ids that may yet get a pod. The sweep deletes the others' policies and secrets."""
    describe: Callable[[Collection[str]], dict[str, OwnerSummary]] = lambda ids: {}
    timers: IdleTimers | None = None


def pod_controllers() -> dict[str, PodController]:
    return {name: each for name, each in controllers.registry.items() if isinstance(each, PodController)}
