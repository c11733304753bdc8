"""A spare's pod is labelled as its owner's will be, so each question about one comes to the pool first."""

from collections.abc import Collection, Iterable, Iterator

from django.db.models import QuerySet

from environments.control import kinds
from environments.control.kinds import Description, Kind
from environments.pools import reconciler
from environments.pools.models import Spare, spares
from environments.pools.recipes import Recipe, recipes
from environments.runtime.pod import Pod
from kimo.core import deadlines
from kimo.core.console import page_of


def register(kind: Kind, recipe: Recipe) -> None:
    recipes[recipe.model.kind] = recipe
    kinds.registry[recipe.model.kind] = Pooled(recipe.model.kind, kind)


class Pooled(Kind):
    """Spares are always read before owners. A claim is one transaction, so none is missed between the two."""

    def __init__(self, name: str, owners: Kind) -> None:
        self.name, self.owners = name, owners

    def reconcile(self, owner_id: str, actor: str) -> None:
        if spare := Spare.objects.in_bulk([owner_id]).get(owner_id):
            reconciler.reconcile(spare)
        else:
            self.owners.reconcile(owner_id, actor)

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        ours = Spare.objects.filter(pk__startswith=recipes[self.name].model.id_prefix)
        return {*deadlines.claim_due(ours), *self.owners.claim_due(polling=polling)}

    def suspects(self, pods: Collection[Pod]) -> Iterator[str]:
        ours = Spare.objects.filter(pool__kind=self.name).in_bulk()
        intact = {
            pod.ref.owner.id for pod in pods if (s := ours.get(pod.ref.owner.id)) and s.is_intact_in(pod)
        }
        yield from ours.keys() - intact
        yield from self.owners.suspects([pod for pod in pods if pod.ref.owner.id not in ours])

    def finished(self, owner_ids: Collection[str]) -> Iterable[str]:
        unclaimed = set(Spare.objects.filter(pk__in=owner_ids).values_list("pk", flat=True))
        return self.owners.finished(set(owner_ids) - unclaimed)

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        return {
            each.pk: Description(
                f"Spare of {each.pool.template.name}",
                each.state,
                each.pool.template.organization_id,
                "",
                page_of(each.pool),
            )
            for each in spares().filter(pk__in=owner_ids)
        } | self.owners.describe(owner_ids)

    def routed(self) -> QuerySet | None:
        return self.owners.routed()

    def keep_time(self, actor: str) -> bool:
        return self.owners.keep_time(actor)

    def timer_owner(self, expired_key: str) -> str | None:
        return self.owners.timer_owner(expired_key)

    def forgive_timers(self) -> None:
        self.owners.forgive_timers()
