"""What environments, instances and sessions all answer in the same way."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Generic, TypeVar

from django.db.models import Q, QuerySet

from environments.controller.kinds import Description, RowKind
from environments.runtime.pod import Pod
from environments.workloads.models import Workload
from kimo.console.links import page_of
from projects.models import Project

W = TypeVar("W", bound=Workload)


class WorkloadKind(RowKind, Generic[W]):
    model: type[W]
    under_way: Q
    """Those that run, or are starting or stopping."""
    with_route: Q
    """The condition of its index on `pod_ip`."""

    def heed_facts(self, workload: W, actor: str, /) -> None:
        """Take the arrows that follow from rows and the time alone."""
        raise NotImplementedError

    def is_in_line(self, workload: W, pods: Sequence[Pod]) -> bool:
        """Whether, for one that is under way, a reconcile would find nothing to do."""
        raise NotImplementedError

    def rows(self) -> QuerySet[W]:
        return self.model._default_manager.select_related("project")

    def review(self, which: Q, actor: str) -> None:
        """A fact that these rest on has changed. The newest give way first."""
        for workload in self.rows().filter(self.under_way, which).order_by("-created_at"):
            self.heed_facts(workload, actor)
            workload.hurry()  # If that lost a race, this decides again.

    def review_project(self, project: Project, actor: str, **_: Any) -> None:
        self.review(Q(project=project), actor)

    def suspects(self, pods: Collection[Pod]) -> Iterator[str]:
        by_owner = defaultdict(list)
        for pod in pods:
            by_owner[pod.ref.owner.id].append(pod)
        for each in self.rows().filter(self.under_way):
            if not self.is_in_line(each, by_owner.pop(each.pk, [])) or each.project.halt:
                yield each.pk
        yield from by_owner

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        return {
            each.pk: Description(
                str(each), each.state, each.organization_id, each.project.name, page_of(each)
            )
            for each in self.rows().filter(pk__in=owner_ids)
        }

    def routed(self) -> QuerySet[W]:
        return self.model._default_manager.filter(self.with_route)
