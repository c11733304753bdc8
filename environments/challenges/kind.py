"""What shared code asks of instances."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import timedelta

from django.db.models import QuerySet

from environments.challenges import clock, lifecycle, reconciler
from environments.challenges.models import LIVE, Instance
from environments.control.kinds import Description, Kind
from environments.runtime.pod import Pod
from kimo.core import deadlines
from kimo.core.console import page_of

LOOK_AHEAD = timedelta(seconds=1.5)


class Instances(Kind):
    def reconcile(self, owner_id: str, actor: str) -> None:
        reconciler.reconcile(owner_id, actor)

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        ids = deadlines.claim_due(Instance.objects.all())
        if polling:
            ids.update(Instance.objects.filter(LIVE, pod_ip="").values_list("pk", flat=True))
        return ids

    def suspects(self, pods: Collection[Pod]) -> Iterator[str]:
        seen = defaultdict(list)
        for pod in pods:
            seen[pod.ref.owner.id].append((pod.ref, pod.serving, pod.ip))
        for each in Instance.objects.filter(LIVE).select_related("project").prefetch_related("template"):
            is_served = seen.pop(each.pk, []) == [(each.ref, True, each.pod_ip)]
            if not is_served or each.project.halt or each.expires_at != each.end_after(each.ttl):
                yield each.pk
        yield from seen

    def finished(self, owner_ids: Collection[str]) -> Iterable[str]:
        return set(owner_ids) - set(
            Instance.objects.filter(LIVE, pk__in=owner_ids).values_list("pk", flat=True)
        )

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        return {
            each.pk: Description(
                str(each), each.state, each.organization_id, each.project.name, page_of(each)
            )
            for each in Instance.objects.filter(pk__in=owner_ids).select_related("project", "seat")
        }

    def routed(self) -> QuerySet:
        return Instance.objects.filter(LIVE)

    def keep_time(self, actor: str) -> bool:
        if is_near := clock.due_within(LOOK_AHEAD).exists():
            lifecycle.keep_time(actor)
        return is_near
