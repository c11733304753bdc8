"""Registers environments as a kind of workload."""

from django.db.models import F, Q

from environments.kinds.workspaces import quotas, reconciler, snapshotting, timers, workspace_sizes
from environments.kinds.workspaces.models import Environment
from environments.kinds.workspaces.pods import removal_spec, spare_spec
from environments.kinds.workspaces.routing import ROUTING
from environments.pools.kinds import PooledKind
from environments.pools.registration import register_pool
from environments.workloads import kinds
from kimo.core.observability.heartbeats import PORTER
from kimo.core.scheduling.controllers import Controller, Deadline, lazy, register

State = Environment.State

KIND = kinds.register(
    kinds.Kind(
        rows=Environment.objects.select_related("project"),
        running=Q(state__in=Environment.pod_states),
        unfinished=~Q(state=State.DELETED, revision=0),
        routed=Q(state=State.ACTIVE),
        awaiting_pod=Q(state=State.STARTING),
        reconcile=reconciler.reconcile,
        apply_project_policy=reconciler.apply_project_policy,
        routing=ROUTING,
        urls="environments.kinds.workspaces.api",
        page_urls="environments.kinds.workspaces.launches.page",
        deadlines=[Deadline(Environment.objects.all(), F("next_snapshot_at"))],
        apply_deadlines=snapshotting.begin_due_snapshots,
        timers=timers,
        size=quotas.SIZE,
        workspaces=workspace_sizes.WORKSPACES,
    )
)
register_pool(PooledKind(Environment, spare_spec, needs_seed=True, removal=removal_spec))
register(
    Controller(
        name="update", reconcile=lazy("environments.kinds.workspaces.transfers.run_step"), process=PORTER
    )
)
