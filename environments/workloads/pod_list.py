"""The pods view: what the runtime says now, joined to who owns it."""

from dataclasses import dataclass
from datetime import timedelta

from django.utils import timezone

from environments.controller.registry import OwnerSummary, pod_controllers
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN
from projects.access import Scope


@dataclass(frozen=True)
class PodEntry:
    pod: Pod
    owner: OwnerSummary | None
    """None for a pod that the sweep has yet to remove."""

    @property
    def organization(self) -> str:
        return self.owner.organization if self.owner else ""

    @property
    def age_s(self) -> int:
        return max(int((timezone.now() - self.pod.created_at).total_seconds()), 0)

    @property
    def age(self) -> timedelta:
        return timedelta(seconds=self.age_s)


def read_pods(scope: Scope, *, helpers: bool) -> list[PodEntry]:
    """Return the scope's main pods, or with `helpers` all its pods, newest first. This calls the runtime."""
    pods = [pod for pod in current.workloads().list() if helpers or pod.ref.role == MAIN]
    owners: dict[str, OwnerSummary] = {}
    for name, kind in pod_controllers().items():
        owners |= kind.describe({pod.ref.owner.id for pod in pods if pod.ref.owner.kind == name})
    pods.sort(key=lambda pod: pod.created_at, reverse=True)
    hidden_ids = scope.find_hidden_ids()
    entries = (
        PodEntry(pod, owners.get(pod.ref.owner.id)) for pod in pods if pod.ref.owner.id not in hidden_ids
    )
    return [entry for entry in entries if scope.covers(entry.organization, entry.pod.ref.owner.project)]
