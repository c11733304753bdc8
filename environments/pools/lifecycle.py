"""The operations on a warm pool: create it, claim a spare, refill it and drain it."""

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
from environments.pools.kinds import pooled_kinds
from environments.pools.models import Pool, Spare, pools_with_counts
from environments.runtime import current
from environments.runtime.pod import Pod
from environments.runtime.workloads import RuntimeUnavailable
from kimo.core import crypto
from kimo.core.db.ids import new_id
from kimo.core.errors import Invalid
from kimo.core.scheduling.controllers import enqueue_reconcile
from projects import quotas
from projects.models import BeingDeleted, Organization
from projects.quotas import OverQuota

MAX_WARMING = 8
# The limit while a user waits for a start, and after a failure.
MIN_WARMING = 1
LOCK_ATTEMPTS, LOCK_RETRY_S = 10, 0.02
QUOTA_RETRY = timedelta(seconds=5)
RECENT_START = timedelta(seconds=10)
State = Spare.State


class ClaimedSpare(NamedTuple):
    id: str
    pod: Pod
    secret_env: dict[str, str] | None
    public_ports: dict[str, int]
    guest_contact: dict[str, Any] | None


def claim(template: Template, kind: str) -> ClaimedSpare | None:
    """Take the oldest usable spare from the template's pool and return it, or None if there is none.

    Call it in the transaction that creates the workload, so that a rollback returns the spare to the pool.
    """
    if not template.definition.pool_size or template.state != Template.State.READY:
        return None
    pool = Pool.objects.filter(template=template, kind=kind)
    ready = Spare.objects.filter(pool__in=pool, state=State.READY).order_by("created_at")
    with suppress(RuntimeUnavailable):  # A cold start can wait for the runtime.
        while spare := _lock_first(ready):
            if claimed := _verify_spare(spare, template):
                spare.delete()
                return claimed
            spare.update_if_current(state=State.DROPPED, due_at=timezone.now())
    return None


def _lock_first(ready: QuerySet[Spare]) -> Spare | None:
    """Lock and return the first unlocked spare, or None. Retries briefly while all are locked."""
    for _ in range(LOCK_ATTEMPTS):
        if (spare := ready.select_for_update(skip_locked=True).first()) or not ready.exists():
            return spare
        time.sleep(LOCK_RETRY_S)
    return None


def _verify_spare(spare: Spare, template: Template) -> ClaimedSpare | None:
    """Return the spare's details if its pod serves on an open node and its template is allowed, or None.

    The watcher may not have reported a lost pod yet, and settings may have changed since the spare started.
    """
    with suppress(Invalid, crypto.SecretUnreadable):
        check_allowed(template)
        pod = next(filter(spare.is_served_by, current.workloads().list(spare.pk)), None)
        if pod and not is_closed(pod.node):
            return ClaimedSpare(spare.pk, pod, spare.secret_env, spare.public_ports, spare.guest_contact)
    return None


def create_pool(template: Template) -> None:
    """Create the template's warm pool, if it has a `pool_size`."""
    definition = template.definition
    if definition.pool_size:
        kind = definition.pool_for.removesuffix("s")
        Pool.objects.create(template=template, kind=kind, size=definition.pool_size)


def pools_to_resize() -> QuerySet[Any]:
    """Return the pools to refill or drain, with a `due_at`: a refill waits for the pool's back-off."""
    is_active = Q(template__state=Template.State.READY)
    pools = pools_with_counts().filter(Q(size__gt=F("warming") + F("ready")) | ~is_active)
    return pools.alias(due_at=Case(When(is_active, then="backoff_until"), default="created_at"))


@transaction.atomic
def refill(pool_id: str, actor: str) -> None:
    """Create the pool's missing spares, a few at a time, or drain the pool if its template is not ready."""
    # If the row is locked, another refill is counting the same spares.
    pool = Pool.objects.select_for_update(skip_locked=True, no_key=True).filter(pk=pool_id).first()
    if pool is None:
        return
    if pool.template.state != Template.State.READY:
        drain(pool)
        return
    if pool.backoff_until > timezone.now():
        return
    pooled, counts = pooled_kinds[pool.kind], pools_with_counts().get(pk=pool_id)
    recent: QuerySet = pooled.model._default_manager.filter(changed_at__gt=timezone.now() - RECENT_START)
    starts = recent.filter(state__in=pooled.model.transitional_states)
    max_warming = MIN_WARMING if pool.failures or starts.exists() else MAX_WARMING
    # Dropped spares that cannot be removed must not pile up.
    room = 2 * pool.size + 1 - counts.dropped - counts.ready
    for _ in range(min(pool.size - counts.ready, max_warming, room) - counts.warming):
        try:
            _add_spare(pool)
        except (OverQuota, BeingDeleted) as error:
            retry = {"problem": error.message.rstrip("."), "backoff_until": timezone.now() + QUOTA_RETRY}
            Pool.objects.filter(pk=pool_id).update(**retry)
            return
        if pool.problem and not pool.failures:
            Pool.objects.filter(pk=pool_id).update(problem="")


@transaction.atomic
def _add_spare(pool: Pool) -> None:
    """Create a spare and queue its start. Raises OverQuota or BeingDeleted, for the pool's organization."""
    pooled = pooled_kinds[pool.kind]
    pool.template.organization.raise_if_being_deleted()
    spare = Spare(id=new_id(pooled.model.id_prefix), pool=pool)
    if secrets := pooled.secrets(pool.template):
        spare.sealed_secret_env = crypto.seal(secrets, spare.pk)
    spare.save(force_insert=True)
    quotas.enforce(pool.template.organization_id, None, quotas.COMPUTE)
    enqueue_reconcile(pool.kind, spare.pk)


def drop_excess_spares(organization_id: str) -> None:
    """Drop the newest spares until the organization is within its quota, or all if it is being deleted."""
    spares = Spare.objects.filter(pool__template__organization=organization_id).exclude(state=State.DROPPED)
    is_being_deleted = Organization.objects.get(pk=organization_id).delete_at
    for spare in spares.order_by("-created_at"):
        with suppress(OverQuota):
            quotas.check(organization_id, None, quotas.COMPUTE)
            if not is_being_deleted:
                return
        Spare.objects.filter(pk=spare.pk).update(state=State.DROPPED, due_at=timezone.now())


def drain(pool: Pool) -> None:
    """Drop all of the pool's spares, and delete the pool once none is left."""
    pool.spares.exclude(state=State.DROPPED).update(state=State.DROPPED, due_at=timezone.now())
    if not pool.spares.exists():
        pool.delete()
