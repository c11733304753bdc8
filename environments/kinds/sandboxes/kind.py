"""Registers sessions as a kind of workload."""

from django.conf import settings
from django.db.models import Q, TextField, Value
from django.db.models.functions import Concat

from environments.kinds.sandboxes import cleanup, deadlines, reconciler, workspace_sizes
from environments.kinds.sandboxes.models import LIVE, STARTED, Session
from environments.kinds.sandboxes.pods import removal_spec, sandbox_spec
from environments.kinds.sandboxes.routing import ROUTING
from environments.pools.kinds import PooledKind
from environments.pools.registration import register_pool
from environments.workloads import kinds
from kimo.core.scheduling.controllers import Controller, Deadline, register

KIND = kinds.register(
    kinds.Kind(
        rows=Session.objects.select_related("project"),
        running=LIVE,
        unfinished=LIVE | Q(due_at__isnull=False),
        routed=STARTED,
        awaiting_pod=Q(state__in=Session.transitional_states),
        reconcile=reconciler.reconcile,
        apply_project_policy=reconciler.apply_project_policy,
        is_converged=reconciler.is_converged,
        routing=ROUTING,
        urls="environments.kinds.sandboxes.api",
        deadlines=[Deadline(Session.objects.filter(STARTED), deadlines.NEXT_DEADLINE)],
        apply_deadlines=deadlines.apply_deadlines,
        size=Concat("template", Value(":"), "tier", output_field=TextField()),
        workspaces=workspace_sizes.WORKSPACES,
    )
)
register_pool(PooledKind(Session, sandbox_spec, removal=removal_spec, needs_guest=True))
register(Controller(name="session-claims", reconcile=cleanup.delete_late_claims, every_s=settings.SWEEP_S))
