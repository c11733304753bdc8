"""What can be done to a pool: claim a spare, and refill it."""

import time
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models import Case, F, Q, QuerySet, When
from django.utils import timezone

from environments.catalog.models import Template
from environments.catalog.pods import check_allowed
from environments.nodes.models import is_closed
from environments.pools.models import Pool, Spare, pools_with_levels
from environments.pools.recipes import recipes
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core import crypto
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid
from kimo.core.scheduling.controllers import enqueue_reconcile

MOST_WARMING = 8
# While someone waits for a start, and after a failure.
FEWEST_WARMING = 1
HELD_LOOKS, HELD_PAUSE_S = 10, 0.02
RECENT_START = timedelta(seconds=10)
State = Spare.State


class Claim(NamedTuple):
    id: str
    pod: Pod
    secret_env: dict[str, str] | None
    public_ports: dict[str, int]
    guest_contact: dict[str, Any] | None


def claim(template: Template, kind: str) -> Claim | None:
    """Call it in the transaction that makes the owner: if that fails, the spare is back in the pool."""
    if not template.definition.pool_size or template.state != Template.State.READY:
        return None
    pool = Pool.objects.filter(template=template, kind=kind)
    ready = Spare.objects.filter(pool__in=pool, state=State.READY).order_by("created_at")
    with suppress(RuntimeUnavailable):  # A cold start can wait for the runtime.
        while spare := _hold_first(ready):
            if taken := _inspect(spare, template):
                spare.delete()
                return taken
            spare.update_if_current(state=State.DROPPED, due_at=timezone.now())
    return None


def _hold_first(ready: QuerySet[Spare]) -> Spare | None:
    """A row may be held by another claim, which is not waited for, or for a moment by its own reconciler."""
    for _ in range(HELD_LOOKS):
        if (spare := ready.select_for_update(skip_locked=True).first()) or not ready.exists():
            return spare
        time.sleep(HELD_PAUSE_S)
    return None


def _inspect(spare: Spare, template: Template) -> Claim | None:
    """The watch may not have told of a loss yet, and the settings may have changed since it started."""
    with suppress(Invalid, crypto.Unreadable):
        check_allowed(template)
        pod = next(filter(spare.is_intact_in, current.workloads().list(spare.pk)), None)
        if pod and not is_closed(pod.node):
            return Claim(spare.pk, pod, spare.secret_env, spare.public_ports, spare.guest_contact)
    return None


def open_pool(template: Template) -> None:
    definition = template.definition
    if definition.pool_size:
        kind = definition.pool_for.removesuffix("s")
        Pool.objects.create(template=template, kind=kind, size=definition.pool_size)


def uneven_pools() -> QuerySet[Any]:
    """Those to fill, each after its rest, and those to drain at once."""
    is_open = Q(template__state=Template.State.READY)
    uneven = pools_with_levels().filter(Q(size__gt=F("warming") + F("ready")) | ~is_open)
    return uneven.alias(due_at=Case(When(is_open, then="resting_until"), default="created_at"))


@transaction.atomic
def refill(pool_id: str, actor: str) -> None:
    # Whoever holds the row is counting the same spares.
    pool = Pool.objects.select_for_update(skip_locked=True, no_key=True).filter(pk=pool_id).first()
    if pool is None:
        return
    if pool.template.state != Template.State.READY:
        _drain(pool)
        return
    if pool.resting_until > timezone.now():
        return
    recipe, levels = recipes[pool.kind], pools_with_levels().get(pk=pool_id)
    owners: QuerySet = recipe.model._default_manager.all()
    starts = owners.filter(
        state__in=recipe.model.transitional_states, changed_at__gt=timezone.now() - RECENT_START
    )
    at_once = FEWEST_WARMING if pool.failures or starts.exists() else MOST_WARMING
    # Spares that cannot be cleared away must not pile up.
    room = 2 * pool.size + 1 - levels.dropped - levels.ready
    for _ in range(min(pool.size - levels.ready, at_once, room) - levels.warming):
        spare = Spare(id=new_id(recipe.model.id_prefix), pool=pool)
        if secrets := recipe.secrets(pool.template):
            spare.sealed_secret_env = crypto.seal(secrets, spare.pk)
        spare.save(force_insert=True)
        enqueue_reconcile(pool.kind, spare.pk)


def _drain(pool: Pool) -> None:
    pool.spares.exclude(state=State.DROPPED).update(state=State.DROPPED, due_at=timezone.now())
    if not pool.spares.exists():
        pool.delete()
