"""What shared code asks of sessions."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import timedelta

from django.db.models import QuerySet

from environments.control.kinds import Description, Kind
from environments.runtime.pod import Pod
from environments.sandboxes import clock, reconciler
from environments.sandboxes.models import LIVE, STARTED, Session
from kimo.core import deadlines
from kimo.core.console import page_of

LOOK_AHEAD = timedelta(seconds=1.5)


class Sessions(Kind):
    def reconcile(self, owner_id: str, actor: str) -> None:
        reconciler.reconcile(owner_id, actor)

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        ids = deadlines.claim_due(Session.objects.all())
        if polling:
            ids.update(Session.objects.filter(state__in=Session.passing_states).values_list("pk", flat=True))
        return ids

    def suspects(self, pods: Collection[Pod]) -> Iterator[str]:
        seen = defaultdict(list)
        for pod in pods:
            seen[pod.ref.owner.id].append(
                (pod.ref, pod.gone or pod.exit_code is not None, pod.ip, pod.frozen)
            )
        for each in Session.objects.filter(LIVE).select_related("project"):
            expected = (each.ref, False, each.pod_ip, each.state == Session.State.PAUSED)
            if seen.pop(each.pk, []) != [expected] or each.project.halt:
                yield each.pk
        yield from seen

    def finished(self, owner_ids: Collection[str]) -> Iterable[str]:
        return set(owner_ids) - set(
            Session.objects.filter(LIVE, pk__in=owner_ids).values_list("pk", flat=True)
        )

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        return {
            each.pk: Description(each.pk, each.state, each.organization_id, each.project.name, page_of(each))
            for each in Session.objects.filter(pk__in=owner_ids).select_related("project")
        }

    def routed(self) -> QuerySet:
        return Session.objects.filter(STARTED)

    def keep_time(self, actor: str) -> bool:
        if is_near := clock.due_within(LOOK_AHEAD).exists():
            for session in clock.due_within(timedelta())[: deadlines.MOST_PER_TICK]:
                clock.catch_up(session, actor)
        return is_near
