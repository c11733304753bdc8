from collections.abc import Collection, Iterator
from contextlib import suppress

from environments.controller.registry import OwnerSummary, PodController, ids_among, owner_ids
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import NeedsOperator
from environments.volumes import reconciler
from environments.volumes.models import LIVE, Volume
from kimo.console.links import detail_url
from kimo.core.scheduling.controllers import register


def find_drifted(pods: Collection[Pod]) -> Iterator[str]:
    """Yield the ids of the volumes that have a helper pod, or that have ended and still have a disk."""
    yield from owner_ids(pods)
    with suppress(NeedsOperator):  # A missing permission must not keep the other kinds from being swept.
        yield from ids_among(Volume.objects.filter(~LIVE))(current.volumes().list())


def describe(ids: Collection[str]) -> dict[str, OwnerSummary]:
    return {
        each.pk: OwnerSummary(
            each.name, each.state, each.organization_id, each.project.name, detail_url(each)
        )
        for each in Volume.objects.filter(pk__in=ids).select_related("project")
    }


register(
    PodController(
        name=Volume.kind,
        reconcile=reconciler.reconcile,
        rows=Volume.objects.all(),
        find_drifted=find_drifted,
        find_unfinished=ids_among(Volume.objects.filter(state=Volume.State.CREATING)),
        describe=describe,
    )
)
