"""What shared code asks of volumes."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from django.db.models import Q

from environments.controller.kinds import Description, RowKind
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import Declined
from environments.volumes import reconciler
from environments.volumes.models import LIVE, Volume
from kimo.console.links import page_of


class Volumes(RowKind):
    model = Volume
    unfinished = Q(state=Volume.State.CREATING)

    def reconcile(self, owner_id: str, actor: str) -> None:
        reconciler.reconcile(owner_id, actor)

    def suspects(self, pods: Collection[Pod]) -> Iterator[str]:
        yield from super().suspects(pods)
        with suppress(Declined):  # A missing permission must not keep the other kinds from being swept.
            yield from Volume.objects.filter(~LIVE, pk__in=current.volumes().list()).values_list(
                "pk", flat=True
            )

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        return {
            each.pk: Description(
                each.name, each.state, each.organization_id, each.project.name, page_of(each)
            )
            for each in Volume.objects.filter(pk__in=owner_ids).select_related("project")
        }
