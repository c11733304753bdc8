"""The few things that shared code asks of a kind of workload. Each kind registers its answers."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from django.db.models import Model, Q, QuerySet

from environments.runtime.pod import Pod
from kimo.core.scheduling import agenda, deadlines

NONE = Q(pk__in=())


@dataclass(frozen=True)
class Description:
    """A pod's owner, for a person."""

    name: str
    state: str
    organization: str
    project_name: str
    page: str
    keep_alive: dict[str, float | None] = field(default_factory=dict)


class Kind:
    """Runs, volumes and nodes are kept in line in the same way, and leave out what they have no use for."""

    def reconcile(self, owner_id: str, actor: str) -> None:
        """Bring the object and its pods into line. It can run twice, late, or in two places at once."""
        raise NotImplementedError

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        """Whose deadline has come. While `polling`, also whoever waits on the watch."""
        return ()

    def suspects(self, pods: Collection[Pod]) -> Iterable[str]:
        """Given all pods of this kind, who might be out of line."""
        return {pod.ref.owner.id for pod in pods}

    def finished(self, owner_ids: Collection[str]) -> Iterable[str]:
        """Of these, who is unknown or will never have a pod again."""
        return owner_ids

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        return {}

    def routed(self) -> QuerySet | None:
        """Those that may have a route."""
        return None

    def keep_time(self, actor: str) -> None:
        """Take the arrows that must not be late, never calling the runtime. `agenda.clocks` says when."""

    def timer_owner(self, expired_key: str, /) -> str | None:
        """Whose timer this Redis key was, if one of this kind's and worth a look."""
        return None

    def forgive_timers(self) -> None:
        """Redis was out of reach, so activity may have gone unrecorded."""


class RowKind(Kind):
    """One whose objects are rows with a `due_at`."""

    model: type[Model]
    watched = NONE
    """Those that wait for news from the watch."""
    unfinished = NONE
    """Those that may yet have a pod."""

    def register(self) -> None:
        registry[self.model.kind] = self  # type: ignore[attr-defined]
        agenda.ticks.add(self.model._default_manager.all())

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        ids = deadlines.claim_due(self.model._default_manager.all())
        return ids | self.ids(self.watched) if polling else ids

    def finished(self, owner_ids: Collection[str]) -> Iterable[str]:
        return set(owner_ids) - self.ids(self.unfinished & Q(pk__in=owner_ids))

    def ids(self, condition: Q) -> set[str]:
        return set(self.model._default_manager.filter(condition).values_list("pk", flat=True))


NODES = "node"

registry: dict[str, Kind] = {}
