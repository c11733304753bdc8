"""The runtime that the settings choose."""

import time
from collections.abc import Iterator
from functools import cache, lru_cache

from django.conf import settings

from environments.runtime.nodes import Nodes
from environments.runtime.storage import Storage
from environments.runtime.volumes import Volumes
from environments.runtime.workloads import Isolation, RuntimeUnavailable, Workloads
from kimo.core.models import installation_label
from kimo.core.observability.checks import Check

ISOLATION_KEPT_S = 10


@cache
def workloads() -> Workloads:
    # Imported here, so that a process loads only the client that it uses.
    if settings.RUNTIME == "kubernetes":
        from environments.runtime.kubernetes.manifests import Site
        from environments.runtime.kubernetes.workloads import KubernetesWorkloads

        site = Site(installation_label(), helper_image=settings.HELPER_IMAGE, **settings.KUBERNETES)
        return KubernetesWorkloads(site)

    from environments.runtime.local.workloads import LocalWorkloads

    return LocalWorkloads(settings.NODE_SOCKET)


def examine() -> Iterator[Check]:
    """Without the database, which may be what is broken."""
    if settings.RUNTIME == "kubernetes":
        from environments.runtime.kubernetes import checkup as cluster
        from environments.runtime.kubernetes.manifests import Site

        return cluster.examine(Site("", helper_image=settings.HELPER_IMAGE, **settings.KUBERNETES))

    from environments.runtime.local import checkup as machine

    return machine.examine(settings.NODE_SOCKET)


def known_isolation() -> Isolation:
    """Return the runtime's isolation as of the last few seconds, or in an outage, an empty one."""
    return _isolation(settings.RUNTIME, time.monotonic() // ISOLATION_KEPT_S)


@lru_cache(maxsize=1)
def _isolation(runtime: str, period: float) -> Isolation:
    try:
        return workloads().isolation() if runtime == "local" else Isolation()
    except RuntimeUnavailable:
        return Isolation()


def nodes() -> Nodes:
    return workloads().nodes


def volumes() -> Volumes:
    return workloads().volumes


def storage() -> Storage:
    return Storage(settings.HELPER_IMAGE)
