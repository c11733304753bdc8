from environments.pools import lifecycle, reconciler
from environments.pools.models import Spare
from kimo.core.scheduling.controllers import Controller, register

# A pool has no `due_at` to postpone: it is due for as long as it has too few spares.
register(Controller(name="pool", reconcile=lifecycle.refill, rows=lifecycle.pools_to_resize(), claims=False))
register(Controller(name="spare", reconcile=reconciler.reconcile, rows=Spare.objects.all()))
