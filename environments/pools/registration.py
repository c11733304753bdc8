"""Gives a kind of workload a warm pool."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from environments.catalog import definition
from environments.controller.registry import OwnerSummary, ids_among, pod_controllers
from environments.pools import reconciler
from environments.pools.kinds import PooledKind, pooled_kinds
from environments.pools.models import Spare, spares
from environments.runtime.pod import Pod
from kimo.console.links import detail_url
from kimo.core.scheduling import controllers
from projects.models import sole_organization_id


def register_pool(pooled: PooledKind) -> None:
    """Let templates have a pool of a registered kind, and extend that kind's controller to its spares.

    A spare's pod has the labels that its workload's will have. Spares are always read before workloads,
    and a claim is one transaction, so an id that is claimed meanwhile is found as one or the other.
    """
    kind = pooled.model.kind
    pooled_kinds[kind], inner = pooled, pod_controllers()[kind]
    definition.POOLED_KINDS.append(f"{kind}s")

    def reconcile(owner_id: str, actor: str) -> None:
        if not reconciler.reconcile(owner_id, actor):
            inner.reconcile(owner_id, actor)

    def find_drifted(pods: Collection[Pod]) -> Iterator[str]:
        by_id = Spare.objects.filter(pool__kind=kind).in_bulk()
        pairs = [(pod, by_id.get(pod.ref.owner.id)) for pod in pods]
        served = ((pod, spare) for pod, spare in pairs if spare and spare.is_served_by(pod))
        yield from by_id.keys() - {spare.pk for pod, spare in served if not pooled.is_outdated(pod)}
        if sole := sole_organization_id():
            others = Spare.objects.filter(pool__kind=kind).exclude(pool__template__organization=sole)
            yield from others.values_list("pk", flat=True)
        yield from inner.find_drifted([pod for pod, spare in pairs if not spare])

    extended = replace(
        inner,
        reconcile=reconcile,
        find_drifted=find_drifted,
        find_unfinished=lambda ids: ids_among(Spare.objects.all())(ids) | inner.find_unfinished(ids),
        describe=lambda ids: _describe(ids) | inner.describe(ids),
    )
    controllers.register(extended)


def _describe(ids: Collection[str]) -> dict[str, OwnerSummary]:
    """Return what the pods view shows of each spare among these ids."""
    templates = ((each, each.pool.template) for each in spares().filter(pk__in=ids))
    return {
        spare.pk: OwnerSummary(
            f"Spare of {template.name}", spare.state, template.organization_id, "", detail_url(spare.pool)
        )
        for spare, template in templates
    }
