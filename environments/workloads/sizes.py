"""How much of a quota a running workload uses."""

from functools import lru_cache

from django.conf import settings

from billing.tiers import Tier
from environments.catalog.models import Template
from projects.quotas import QuotaUse


def get_pod_limits(template_id: str, tier: int | None = None) -> Tier:
    """Return the limits of a whole pod of the template, at `tier` or else at the template's own.

    Each service has the tier's CPU and memory for itself, and shares the disk.
    """
    own_tier, containers = _read_template(template_id)
    # A tier that the operator has removed counts as the last.
    cpu, memory_mib, disk_mib = settings.TIERS[min(tier or own_tier, len(settings.TIERS)) - 1]
    return Tier(cpu * containers, memory_mib * containers, disk_mib)


def get_size(template_id: str, tier: int | None = None) -> QuotaUse:
    """Return how much of a quota one pod of the template uses, at `tier` or else at the template's own."""
    limits = get_pod_limits(template_id, tier)
    return QuotaUse(1, limits.cpu, limits.memory_mib)


def largest(*sizes: QuotaUse) -> QuotaUse:
    return QuotaUse(*map(max, zip(*sizes, strict=True)))


def count_use(group: str, count: int) -> QuotaUse:
    """Return what `count` pods use. `group` has each "template id" or "template id:tier" they may run."""
    choices = (word.partition(":") for word in group.split())
    size = largest(*(get_size(template_id, int(tier or 0)) for template_id, _, tier in choices))
    return QuotaUse(count, size.cpu * count, size.memory_mib * count)


@lru_cache(4096)
def _read_template(template_id: str) -> tuple[int, int]:
    """Return a template version's tier and its number of containers, which never change."""
    definition = Template.objects.get(pk=template_id).definition
    return definition.tier, 1 + len(definition.services)
