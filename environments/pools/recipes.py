"""What a pool needs to know of a kind of workload. Each kind that can be pooled registers its recipe."""

from collections.abc import Callable
from dataclasses import dataclass

from environments.catalog.models import Template
from environments.runtime.spec import Owner, PodRef, PodSpec
from environments.workloads.models import Workload

Secrets = dict[str, str] | None


@dataclass(frozen=True)
class Recipe:
    model: type[Workload]
    pod_spec: Callable[[Template, PodRef, Secrets], PodSpec]
    secrets: Callable[[Template], Secrets] = lambda template: None
    """What a spare is born with."""
    is_deployed: bool = False
    """A deployment, and not a bare pod."""
    needs_seed: bool = False
    """Whether a helper pod must make its workspace first."""
    removal: Callable[[Template, Owner], PodSpec] | None = None
    """Returns the helper pod that removes its workspace, if that is on the shared volume."""
    needs_guest: bool = False


recipes: dict[str, Recipe] = {}
