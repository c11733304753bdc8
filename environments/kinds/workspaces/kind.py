"""What shared code asks of environments."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from django.db.models import Q

from environments.controller.kinds import Description
from environments.kinds.workspaces import reconciler, saving, timers
from environments.kinds.workspaces.models import Environment
from environments.kinds.workspaces.pods import removal_spec, spare_spec
from environments.pools.kind import PooledKind
from environments.pools.recipes import Recipe
from environments.runtime.pod import Pod

State = Environment.State


class Environments(PooledKind[Environment]):
    model = Environment
    recipe = Recipe(Environment, spare_spec, needs_seed=True, removal=removal_spec)
    under_way = Q(state__in=Environment.pod_states)
    watched = Q(state=State.STARTING)
    with_route = Q(state=State.ACTIVE)
    unfinished = ~Q(state=State.DELETED, revision=0)

    reconcile_owner = staticmethod(reconciler.reconcile)
    heed_facts = staticmethod(reconciler.heed_facts)
    keep_time = staticmethod(saving.keep_schedules)
    timer_owner = staticmethod(timers.owner_of)
    forgive_timers = staticmethod(timers.renew_all)

    def is_in_line(self, workload: Environment, pods: Sequence[Pod]) -> bool:
        return workload.is_served_by(pods)

    def suspects(self, pods: Collection[Pod]) -> Iterator[str]:
        yield from super().suspects(pods)
        yield from timers.lapsed(list(self.ids(self.under_way)))

    def describe(self, owner_ids: Collection[str]) -> dict[str, Description]:
        described, left = super().describe(owner_ids), timers.time_left(owner_ids)
        # A spare has no project, and no timers.
        return {
            pk: replace(each, keep_alive=left[pk]) if each.project_name else each
            for pk, each in described.items()
        }
