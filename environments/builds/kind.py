"""What shared code asks of templates, whose builds have pods."""

from collections.abc import Collection, Iterable

from environments.builds import tasks
from environments.catalog.models import Template
from environments.control.kinds import Description, Kind
from kimo.core import deadlines
from kimo.core.console import page_of
from kimo.core.tasks import enqueue


class Builds(Kind):
    def reconcile(self, owner_id: str, actor: str) -> None:
        enqueue(tasks.advance, owner_id)

    def claim_due(self, *, polling: bool) -> Iterable[str]:
        return deadlines.claim_due(Template.objects.all())

    def finished(self, owner_ids: Collection[str]) -> Iterable[str]:
        building = Template.objects.filter(pk__in=owner_ids, state=Template.State.BUILDING)
        return set(owner_ids) - set(building.values_list("pk", flat=True))

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        return {
            each.pk: Description(f"Build of {each.name}", each.state, each.organization_id, "", page_of(each))
            for each in Template.objects.filter(pk__in=owner_ids)
        }
