"""What shared code asks of templates, whose builds have pods."""

from collections.abc import Collection

from django.db.models import Q

from environments.builds import tasks
from environments.catalog.models import Template
from environments.controller.kinds import Description, RowKind
from kimo.console.links import page_of
from kimo.core.scheduling.tasks import enqueue


class Builds(RowKind):
    model = Template
    unfinished = Q(state=Template.State.BUILDING)

    def reconcile(self, owner_id: str, actor: str) -> None:
        enqueue(tasks.advance, owner_id)

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        return {
            each.pk: Description(f"Build of {each.name}", each.state, each.organization_id, "", page_of(each))
            for each in Template.objects.filter(pk__in=owner_ids)
        }
