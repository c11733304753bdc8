"""Access to the runtime that KIMO_RUNTIME selects."""

import time
from collections.abc import Iterator
from functools import cache, lru_cache

from django.conf import settings

from environments.runtime import features
from environments.runtime.nodes import RuntimeNodes
from environments.runtime.storage import StorageJobs
from environments.runtime.volumes import RuntimeVolumes
from environments.runtime.workloads import Isolation, RuntimeUnavailable, Workloads
from kimo.core.models import installation_label
from kimo.core.observability.checks import Check

ISOLATION_CACHE_S = 10


@cache
def workloads() -> Workloads:
    """Return this process's client for the pods of the configured runtime."""
    # Imported here, so that a process loads only the client that it uses.
    if settings.RUNTIME == "kubernetes":
        from environments.runtime.kubernetes.manifests import ClusterConfig
        from environments.runtime.kubernetes.workloads import KubernetesWorkloads

        label = installation_label()
        config = ClusterConfig(label, helper_image=settings.HELPER_IMAGE, **settings.KUBERNETES)
        return KubernetesWorkloads(config, cluster_features)

    from environments.runtime.local.workloads import LocalWorkloads

    return LocalWorkloads(settings.NODE_SOCKET)


def check_runtime() -> Iterator[Check]:
    """Run `kimo doctor`'s checks of the runtime. They do not use the database, which may be down."""
    if settings.RUNTIME == "kubernetes":
        from environments.runtime.kubernetes.diagnostics import check_cluster
        from environments.runtime.kubernetes.manifests import ClusterConfig

        return check_cluster(ClusterConfig("", helper_image=settings.HELPER_IMAGE, **settings.KUBERNETES))

    from environments.runtime.local.diagnostics import check_node

    return check_node(settings.NODE_SOCKET)


def cluster_features() -> features.ClusterFeatures:
    """Return what Kimo's tests of its Kubernetes cluster have found. Nothing is known of the local runtime.

    It reads the database and not the cluster, so an outage of the cluster does not change it.
    """
    return features.read_stored() if settings.RUNTIME == "kubernetes" else features.ClusterFeatures()


def cached_isolation() -> Isolation:
    """Return the runtime's isolation as of the last few seconds, or an empty Isolation in an outage."""
    return _fetch_isolation(settings.RUNTIME, time.monotonic() // ISOLATION_CACHE_S)


@lru_cache(maxsize=1)
def _fetch_isolation(runtime: str, period: float) -> Isolation:
    """Ask the local node for its isolation, or read the cluster's. `period` only expires the cache."""
    if runtime == "kubernetes":
        return cluster_features().isolation
    try:
        return workloads().isolation()
    except RuntimeUnavailable:
        return Isolation()


def nodes() -> RuntimeNodes:
    return workloads().nodes


def volumes() -> RuntimeVolumes:
    return workloads().volumes


def has_shared_volume() -> bool:
    """Return whether workspaces have a volume in common. If not, each session has its own claim."""
    return settings.RUNTIME == "local" or bool(settings.KUBERNETES["workspace_claim"])


def storage() -> StorageJobs:
    return StorageJobs(settings.HELPER_IMAGE)
