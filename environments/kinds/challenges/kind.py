"""What shared code asks of instances."""

from collections.abc import Sequence

from django.db.models import Q, QuerySet

from environments.kinds.challenges import clock, flags, reconciler
from environments.kinds.challenges.models import LIVE, Instance
from environments.kinds.challenges.pods import challenge_spec
from environments.pools.kind import PooledKind
from environments.pools.recipes import Recipe
from environments.runtime.pod import Pod


class Instances(PooledKind[Instance]):
    model = Instance
    recipe = Recipe(Instance, challenge_spec, flags.new_secrets, is_deployed=True)
    under_way = unfinished = with_route = LIVE
    watched = LIVE & Q(pod_ip="")

    reconcile_owner = staticmethod(reconciler.reconcile)
    heed_facts = staticmethod(reconciler.heed_facts)
    keep_time = staticmethod(clock.keep_time)

    def rows(self) -> QuerySet[Instance]:
        return super().rows().select_related("seat").prefetch_related("template")

    def is_in_line(self, workload: Instance, pods: Sequence[Pod]) -> bool:
        return workload.is_served_by(pods) and workload.expires_at == workload.end_after(workload.ttl)
