"""Registers instances as a kind of workload."""

from django.db.models import Q

from environments.kinds.challenges import deadlines, flags, reconciler
from environments.kinds.challenges.models import LIVE, Instance
from environments.kinds.challenges.pods import challenge_spec
from environments.kinds.challenges.routing import ROUTING
from environments.pools.kinds import PooledKind
from environments.pools.registration import register_pool
from environments.workloads import kinds

KIND = kinds.register(
    kinds.Kind(
        rows=Instance.objects.select_related("project", "seat").prefetch_related("template"),
        running=LIVE,
        unfinished=LIVE,
        routed=LIVE,
        awaiting_pod=LIVE & Q(pod_ip=""),
        reconcile=reconciler.reconcile,
        apply_project_policy=reconciler.apply_project_policy,
        is_converged=lambda row, pods: row.is_served_by(pods) and row.expires_at == row.expiry_for(row.ttl),
        routing=ROUTING,
        urls="environments.kinds.challenges.api",
        deadlines=deadlines.DEADLINES,
        apply_deadlines=deadlines.apply_deadlines,
    )
)
register_pool(
    PooledKind(
        Instance,
        challenge_spec,
        flags.new_secrets,
        is_deployed=True,
        is_outdated=lambda pod: not pod.allows_debugging,
    )
)
