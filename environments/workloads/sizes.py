"""How much of a quota a running workload uses."""

from functools import lru_cache

from django.conf import settings

from environments.catalog.models import Template
from projects.quotas import QuotaUse


def get_size(template_id: str, tier: int | None = None) -> QuotaUse:
    """Return what one pod of the template uses, at `tier` or else its own. Each service counts a tier."""
    own_tier, containers = _read_template(template_id)
    # A tier that the operator has removed counts as the last.
    cpu, memory_mib, _ = settings.TIERS[min(tier or own_tier, len(settings.TIERS)) - 1]
    return QuotaUse(1, cpu * containers, memory_mib * containers)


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
