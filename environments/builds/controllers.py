from collections.abc import Collection

from environments.catalog.models import Template
from environments.controller.registry import OwnerSummary, PodController, ids_among
from kimo.console.links import detail_url
from kimo.core.observability.heartbeats import PORTER
from kimo.core.scheduling.controllers import lazy, register


def describe(ids: Collection[str]) -> dict[str, OwnerSummary]:
    """Return, by template id, how the console shows each of these templates as the owner of build pods."""
    return {
        each.pk: OwnerSummary(f"Build of {each.name}", each.state, each.organization_id, "", detail_url(each))
        for each in Template.objects.filter(pk__in=ids)
    }


register(
    PodController(
        name=Template.kind,
        reconcile=lazy("environments.builds.pipeline.reconcile"),
        process=PORTER,
        rows=Template.objects.all(),
        find_unfinished=ids_among(Template.objects.filter(state=Template.State.BUILDING)),
        describe=describe,
    )
)
