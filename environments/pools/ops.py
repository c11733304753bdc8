"""Metrics and restore for pools."""

from collections.abc import Iterator

from django.utils import timezone

from environments.pools import lifecycle
from environments.pools.models import Pool, Spare, pools_with_counts
from kimo.ops.metrics import Metric
from kimo.ops.restore import Restore
from projects.models import Organization


def database_metrics() -> Iterator[Metric]:
    """Yield the pools' sizes and spares by template name, so that a template's versions are added up."""
    sizes, spares = [], []
    for pool in pools_with_counts().select_related("template"):
        labels = (pool.template.organization_id, pool.template.name)
        sizes.append((*labels, pool.size))
        spares += [(*labels, state, getattr(pool, state)) for state in Spare.State.values]
    yield Metric("pool_size", "The spares that it should have.", "organization template", sizes)
    yield Metric("pool_spares", "The spares that it has.", "organization template state", spares)


def after_restore(restore: Restore) -> None:
    """Delete all spares' rows. Any may have been claimed since the backup, so none may be reused or wiped."""
    Spare.objects.all().delete()


def purge_organization(organization: Organization, actor: str) -> bool:
    pools = Pool.objects.filter(template__organization=organization)
    for pool in pools.all():
        lifecycle.drain(pool)
    return not pools.exists()


def after_reseal() -> None:
    """Have all spares replaced, since their guests may have tokens from an old secret key."""
    Spare.objects.exclude(state=Spare.State.DROPPED).update(state=Spare.State.DROPPED, due_at=timezone.now())
