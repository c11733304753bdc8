"""What shared code asks of environments."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from django.db.models import Q, QuerySet

from environments.control.kinds import Description, Kind
from environments.runtime.pod import Pod
from environments.runtime.spec import MAIN
from environments.workspaces import reconciler, timers
from environments.workspaces.models import Environment, environments
from kimo.core import deadlines
from kimo.core.console import page_of

State = Environment.State


class Environments(Kind):
    def reconcile(self, owner_id: str, actor: str) -> None:
        reconciler.reconcile(owner_id, actor)

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        ids = deadlines.claim_due(Environment.objects.all())
        if polling:
            ids.update(Environment.objects.filter(state=State.STARTING).values_list("pk", flat=True))
        return ids

    def suspects(self, pods: Collection[Pod]) -> Iterator[str]:
        by_owner = defaultdict(list)
        for pod in pods:
            by_owner[pod.ref.owner.id].append(pod)
        running = list(environments().filter(state__in=Environment.running_states))
        yield from timers.lapsed([environment.pk for environment in running])
        for environment in running:
            seen = [
                (pod.ref.role, pod.ref.generation, pod.serving, pod.ip)
                for pod in by_owner.pop(environment.pk, [])
            ]
            if seen != [(MAIN, environment.generation, True, environment.pod_ip)] or environment.project.halt:
                yield environment.pk
        yield from by_owner

    def finished(self, owner_ids: Collection[str]) -> Iterable[str]:
        unfinished = Environment.objects.filter(~Q(state=State.DELETED, revision=0), pk__in=owner_ids)
        return set(owner_ids) - set(unfinished.values_list("pk", flat=True))

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        left = timers.time_left(owner_ids)
        return {
            each.pk: Description(
                each.name, each.state, each.organization_id, each.project.name, page_of(each), left[each.pk]
            )
            for each in environments().filter(pk__in=owner_ids)
        }

    def routed(self) -> QuerySet:
        return Environment.objects.filter(state=State.ACTIVE)

    def timer_owner(self, expired_key: str) -> str | None:
        return timers.owner_of(expired_key)

    def forgive_timers(self) -> None:
        timers.renew_all()
