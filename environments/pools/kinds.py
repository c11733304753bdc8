"""How a pool starts and removes the spares of each kind of workload that can be pooled."""

from collections.abc import Callable
from dataclasses import dataclass

from environments.catalog.models import Template
from environments.runtime.pod import Pod
from environments.runtime.spec import Owner, PodRef, PodSpec
from environments.workloads.models import Workload

Secrets = dict[str, str] | None


@dataclass(frozen=True)
class PooledKind:
    model: type[Workload]
    pod_spec: Callable[[Template, PodRef, Secrets], PodSpec]
    secrets: Callable[[Template], Secrets] = lambda template: None
    """Returns the secret variables of a new spare."""
    is_deployed: bool = False
    """Whether a spare runs as a deployment, and not as a bare pod."""
    needs_seed: bool = False
    """Whether a helper pod must seed a spare's workspace first."""
    removal: Callable[[Template, Owner], PodSpec] | None = None
    """Returns the helper pod that removes a spare's workspace, if that is on the shared volume."""
    needs_guest: bool = False
    is_outdated: Callable[[Pod], bool] = lambda pod: False
    """Returns whether an earlier release made the pod without something that it needs now.

    The next sweep replaces such a spare. Until then it can be claimed.
    """


pooled_kinds: dict[str, PooledKind] = {}
