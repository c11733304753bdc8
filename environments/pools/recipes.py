"""What a pool needs to know of a kind of workload. Each kind that can be pooled registers its recipe."""

from collections.abc import Callable
from dataclasses import dataclass

from environments.catalog.models import Template
from environments.control.models import Workload
from environments.runtime.spec import PodRef, PodSpec

Secrets = dict[str, str] | None


@dataclass(frozen=True)
class Recipe:
    model: type[Workload]
    pod_spec: Callable[[Template, PodRef, Secrets], PodSpec]
    secrets: Callable[[Template], Secrets] = lambda template: None
    """What a spare is born with."""
    is_deployed: bool = False
    """A deployment, and not a bare pod."""
    has_lasting_workspace: bool = False
    """On the shared volume, where helper pods make and remove it."""
    needs_guest: bool = False


recipes: dict[str, Recipe] = {}
