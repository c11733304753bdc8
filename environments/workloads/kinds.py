"""The registry of the kinds of workload. An app registers one Kind, in its `kind` module."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, NamedTuple

from django.db.models import Count, F, Q, QuerySet
from django.db.models.expressions import Combinable

from billing import meters
from environments.controller.registry import IdleTimers, OwnerSummary, PodController, ids_among
from environments.runtime.pod import Pod
from environments.workloads import sizes
from environments.workloads.models import Workload
from environments.workloads.routing import Routing, W
from kimo.console.links import detail_url
from kimo.core.scheduling import controllers
from kimo.core.scheduling.controllers import Deadline
from projects import quotas


class WorkspaceFolders(NamedTuple):
    paths: list[str]
    """From the root of the shared volume."""
    user: int
    """The Unix user who can read them."""
    max_bytes: int
    """Counting may stop once it is past this."""


@dataclass(frozen=True)
class StoredWorkspaces(Generic[W]):
    changed_since: Callable[[datetime], QuerySet[W]]
    """Returns the workloads whose files may have changed since that time."""
    locate: Callable[[W], WorkspaceFolders]
    enforce_limit: Callable[[W, int, str], None]
    """Takes a workload, its new size in bytes and an actor, and stops it if that is too much."""


@dataclass(frozen=True, kw_only=True)
class Kind(Generic[W]):
    """All that shared code needs to reconcile, sweep, route and meter the workloads of one model."""

    rows: QuerySet[W]
    """All of its workloads, with the relations that the functions below read."""
    running: Q
    """Those that run, or are starting or stopping."""
    unfinished: Q
    """Those that may yet get a pod."""
    routed: Q
    """Those that may have a `pod_ip`. The model has an index on that column with this condition."""
    awaiting_pod: Q
    """Those that wait for a pod event, and so are polled while the watcher is down."""

    reconcile: Callable[[str, str], None]
    """Takes an id and an actor, and brings that workload and its pods into line."""
    apply_project_policy: Callable[[W, str], None]
    """Makes the transitions that follow from its project, such as ending it at a spend cap."""
    is_converged: Callable[[W, Sequence[Pod]], bool] = Workload.is_served_by
    """Returns whether a reconcile of a running workload with these pods would find nothing to do."""
    routing: Routing[W]
    urls: str = ""
    """The module whose `urlpatterns` are its part of /api/v1/."""
    page_urls: str = ""
    """The module whose `urlpatterns` are its pages outside the API and the console."""
    deadlines: Sequence[Deadline] = ()
    apply_deadlines: Callable[[str], None] = lambda actor: None
    timers: IdleTimers | None = None
    size: Combinable = field(default_factory=lambda: F("template"))
    """What a running workload counts as in a quota, in the form that `sizes.count_use` takes."""
    workspaces: StoredWorkspaces[W] | None = None
    """For a kind whose files are on the shared volume: how they are measured."""

    @property
    def name(self) -> str:
        return self.rows.model.kind

    def apply_policy_to(self, which: Q, actor: str) -> None:
        """Apply their projects' policy to the running workloads that match, the newest first."""
        for workload in self.rows.filter(self.running, which).order_by("-created_at"):
            self.apply_project_policy(workload, actor)
            workload.enqueue_reconcile()  # It decides again, in case that lost a race.

    def find_drifted(self, pods: Collection[Pod]) -> Iterator[str]:
        """Yield the ids of the workloads that differ from their pods, are idle, or have a halted project."""
        by_owner = defaultdict(list)
        for pod in pods:
            by_owner[pod.ref.owner.id].append(pod)
        running = list(self.rows.filter(self.running))
        for each in running:
            if not self.is_converged(each, by_owner.pop(each.pk, [])) or each.project.halt_reason:
                yield each.pk
        yield from by_owner
        yield from self.timers.find_idle([each.pk for each in running]) if self.timers else ()

    def describe(self, ids: Collection[str]) -> dict[str, OwnerSummary]:
        """Return what the pods view shows of each of these workloads."""
        left = self.timers.time_left(ids) if self.timers else {}
        return {
            row.pk: OwnerSummary(
                str(row),
                row.state,
                row.organization_id,
                row.project.name,
                detail_url(row),
                left.get(row.pk, {}),
            )
            for row in self.rows.filter(pk__in=ids)
        }


registry: dict[str, Kind[Any]] = {}


def find_by_id(workload_id: str) -> Kind[Any]:
    """Return the kind of the workload that has this id."""
    return next(kind for kind in registry.values() if workload_id.startswith(f"{kind.rows.model.id_prefix}-"))


def register(kind: Kind[W]) -> Kind[W]:
    """Add the kind to the registry, with its controller, compute meters and use of quotas, and return it."""
    registry[kind.name] = kind
    meters.COMPUTE_KINDS.append(kind.name)
    plain_rows = kind.rows.model._default_manager.all()
    quotas.consumers.append(
        quotas.Consumer(plain_rows.filter(kind.running), Count("*"), sizes.count_use, kind.size)
    )
    controller = PodController(
        name=kind.name,
        reconcile=kind.reconcile,
        rows=plain_rows,
        polled=plain_rows.filter(kind.awaiting_pod),
        deadlines=kind.deadlines,
        apply_deadlines=kind.apply_deadlines,
        find_drifted=kind.find_drifted,
        find_unfinished=ids_among(plain_rows.filter(kind.unfinished)),
        describe=kind.describe,
        timers=kind.timers,
    )
    controllers.register(controller)
    return kind
