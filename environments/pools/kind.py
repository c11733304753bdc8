"""A spare's pod is labelled as its owner's will be, so each question about one comes to the pool first."""

from collections.abc import Collection, Iterable, Iterator

from environments.controller.kinds import Description
from environments.pools import reconciler
from environments.pools.models import Spare, spares
from environments.pools.recipes import Recipe, recipes
from environments.runtime.pod import Pod
from environments.workloads.workloads import W, WorkloadKind
from kimo.console.links import page_of
from kimo.core.scheduling import deadlines
from projects.signals import project_halted


class PooledKind(WorkloadKind[W]):
    """Spares are always read before owners. A claim is one transaction, so none is missed between the two."""

    recipe: Recipe

    def register(self) -> None:
        super().register()
        recipes[self.model.kind] = self.recipe
        project_halted.connect(self.review_project)

    def reconcile_owner(self, owner_id: str, actor: str, /) -> None:
        raise NotImplementedError

    def reconcile(self, owner_id: str, actor: str) -> None:
        if spare := Spare.objects.in_bulk([owner_id]).get(owner_id):
            reconciler.reconcile(spare)
        else:
            self.reconcile_owner(owner_id, actor)

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        ours = Spare.objects.filter(pk__startswith=self.model.id_prefix)
        return {*deadlines.claim_due(ours), *super().claim_due(polling=polling)}

    def suspects(self, pods: Collection[Pod]) -> Iterator[str]:
        ours = Spare.objects.filter(pool__kind=self.model.kind).in_bulk()
        intact = {
            pod.ref.owner.id for pod in pods if (s := ours.get(pod.ref.owner.id)) and s.is_intact_in(pod)
        }
        yield from ours.keys() - intact
        yield from super().suspects([pod for pod in pods if pod.ref.owner.id not in ours])

    def finished(self, owner_ids: Collection[str]) -> Iterable[str]:
        unclaimed = set(Spare.objects.filter(pk__in=owner_ids).values_list("pk", flat=True))
        return super().finished(set(owner_ids) - unclaimed)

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
        } | super().describe(owner_ids)
