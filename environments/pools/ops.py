"""Metrics and restore for pools."""

from collections.abc import Iterator

from environments.pools.models import Spare, pools_with_levels
from kimo.ops.metrics import Metric
from kimo.ops.restore import Restore


def database_metrics() -> Iterator[Metric]:
    """The versions of a template are added up, since an old one's pool lasts until its spares are gone."""
    pools = list(pools_with_levels().select_related("template"))
    labels, named = "organization template", [(p.template.organization_id, p.template.name, p) for p in pools]
    yield Metric(
        "pool_size", "The spares that it should have.", labels, [(o, t, p.size) for o, t, p in named]
    )
    spares = [(o, t, state, getattr(p, state)) for o, t, p in named for state in Spare.State.values]
    yield Metric("pool_spares", "The spares that it has.", f"{labels} state", spares)


def after_restore(restore: Restore) -> None:
    """Forget the spares. One may have been claimed, so it must be neither handed out again nor wiped."""
    Spare.objects.all().delete()
