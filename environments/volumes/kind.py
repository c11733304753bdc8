"""What shared code asks of volumes."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from environments.control.kinds import Description, Kind
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import Declined
from environments.volumes import reconciler
from environments.volumes.models import LIVE, Volume
from kimo.core import deadlines
from kimo.core.console import page_of


class Volumes(Kind):
    def reconcile(self, owner_id: str, actor: str) -> None:
        reconciler.reconcile(owner_id, actor)

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        return deadlines.claim_due(Volume.objects.all())

    def suspects(self, pods: Collection[Pod]) -> Iterator[str]:
        yield from super().suspects(pods)
        with suppress(Declined):  # A missing permission must not keep the other kinds from being swept.
            yield from Volume.objects.filter(~LIVE, pk__in=current.volumes().list()).values_list(
                "pk", flat=True
            )

    def finished(self, owner_ids: Collection[str]) -> Iterable[str]:
        creating = Volume.objects.filter(pk__in=owner_ids, state=Volume.State.CREATING)
        return set(owner_ids) - set(creating.values_list("pk", flat=True))

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        return {
            each.pk: Description(
                each.name, each.state, each.organization_id, each.project.name, page_of(each)
            )
            for each in Volume.objects.filter(pk__in=owner_ids).select_related("project")
        }
