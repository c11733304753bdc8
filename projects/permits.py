"""What an open API request depends on, so that it can be ended when its key loses access."""

from collections.abc import Collection
from typing import NamedTuple, Self

from projects.access import Scope
from projects.keys import get_usable_keys
from projects.models import Ownership


class KeyPermit(NamedTuple):
    """A key's access to the API, and to the project and workload that the request is about, if any."""

    key_id: str
    organization_id: str = ""
    project_id: str = ""
    workload_id: str = ""

    @classmethod
    def find_lapsed(cls, permits: Collection[Self]) -> set[Self]:
        """Return the permits whose key is no longer usable, or no longer covers their object."""
        keys = get_usable_keys().in_bulk({each.key_id for each in permits})
        scopes = {key_id: Scope.for_key(key) for key_id, key in keys.items()}
        personal = Ownership.objects.filter(pk__in={each.workload_id for each in permits} - {""})
        people = {each.pk: each.user_ids for each in personal.prefetch_related("shared_with")}

        def holds(permit: Self) -> bool:
            if not (scope := scopes.get(permit.key_id)):
                return False
            named = people.get(permit.workload_id)
            return not permit.project_id or scope.covers(permit.organization_id, permit.project_id, named)

        return {each for each in permits if not holds(each)}
