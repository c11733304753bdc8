"""Finds the organizations and projects whose quota is used up, so that the console can show them."""

from django.core.cache import cache
from django.db.models import Q

from projects import quotas
from projects.models import Organization, Project

QUOTA_LABELS = {
    "workloads": "Workloads",
    "cpu": "CPUs",
    "memory_mib": "Memory in MiB",
    "storage_gib": "Storage in GiB",
}
# Counting takes a query for each organization with a quota, so all pages share one result for a while.
CACHED_S_PER_ORGANIZATION = 0.1


def describe_full(tenancy: Organization | Project) -> str:
    """Return a sentence that names each part of the quota that is used up, or "" if none is."""
    if not tenancy.quota or not (names := _find_full_parts(tenancy.quota, quotas.count_for(tenancy))):
        return ""
    parts = ", ".join(f"{QUOTA_LABELS[name]}: {tenancy.quota[name]:.12g}" for name in names)
    who = "an owner" if isinstance(tenancy, Project) else "staff"
    return f"Its quota is used up ({parts}). Stop or delete something, or ask {who} to raise it."


def find_full_ids(model: type[Organization] | type[Project]) -> list[str]:
    """Return the ids of the organizations, or of the projects, that have used up a part of their quota."""
    with_quota = model.objects.filter(~Q(quota={}), delete_at=None)
    limited = list(with_quota.values_list("pk", "organization" if model is Project else "pk", "quota"))
    organization_ids = {organization_id for _, organization_id, _ in limited}

    def count() -> list[str]:
        uses = {each: quotas.count(each) for each in organization_ids}
        return [
            pk
            for pk, organization_id, quota in limited
            if _find_full_parts(quota, uses[organization_id][None if pk == organization_id else pk])
        ]

    cached_s = int(len(organization_ids) * CACHED_S_PER_ORGANIZATION)
    return (
        list(cache.get_or_set(f"full-quotas/{model.__name__}", count, cached_s) or ())
        if cached_s
        else count()
    )


def _find_full_parts(quota: dict[str, float], used: quotas.QuotaUse) -> list[str]:
    """Return the names of the limits that have been reached. A limit of 0 is a ban, and is not full."""
    return [name for name in QUOTA_LABELS if name in quota and 0 < getattr(used, name) >= quota[name]]
