"""What shared code asks of sessions."""

from collections.abc import Sequence

from django.db.models import Q

from environments.kinds.sandboxes import clock, reconciler
from environments.kinds.sandboxes.models import LIVE, STARTED, Session
from environments.kinds.sandboxes.pods import removal_spec, sandbox_spec
from environments.pools.kind import PooledKind
from environments.pools.recipes import Recipe
from environments.runtime.pod import Pod


class Sessions(PooledKind[Session]):
    model = Session
    recipe = Recipe(Session, sandbox_spec, removal=removal_spec, needs_guest=True)
    under_way = LIVE
    unfinished = LIVE | Q(due_at__isnull=False)
    with_route = STARTED
    watched = Q(state__in=Session.passing_states)

    reconcile_owner = staticmethod(reconciler.reconcile)
    heed_facts = staticmethod(reconciler.heed_facts)
    keep_time = staticmethod(clock.keep_time)

    def is_in_line(self, workload: Session, pods: Sequence[Pod]) -> bool:
        """Its pod need not be ready: a run may stop what listens on a port."""
        seen = [(pod.ref, pod.gone or pod.exit_code is not None, pod.ip, pod.frozen) for pod in pods]
        return seen == [(workload.ref, False, workload.pod_ip, workload.state == Session.State.PAUSED)]
