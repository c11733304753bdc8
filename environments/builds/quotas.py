"""Counts builds against their organization's quota."""

from django.conf import settings
from django.db.models import Count, F, Value

from environments.catalog.models import Template
from environments.workloads import sizes
from projects.quotas import Consumer, QuotaUse, consumers


def count_use(template_id: str, count: int) -> QuotaUse:
    """Return what a build uses at most: a builder's pod, or the template's own for the later steps."""
    cpu, memory_mib, _ = settings.BUILD_SIZE
    builder = (
        QuotaUse(1, cpu, memory_mib)
        if Template.objects.filter(pk=template_id, stored_definition__has_key="containerfile").exists()
        else QuotaUse()
    )
    return sizes.largest(builder, sizes.get_size(template_id))


consumers.append(
    Consumer(
        Template.objects.filter(state=Template.State.BUILDING),
        Count("*"),
        count_use,
        F("pk"),
        project=Value(""),
    )
)
