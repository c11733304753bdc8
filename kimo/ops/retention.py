"""How long the rows of each table are kept, and the one task that removes them."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from celery import shared_task
from django.apps import apps
from django.db import transaction
from django.db.models import PROTECT, Exists, Model, OuterRef, Q, QuerySet
from django.utils import timezone

from environments.catalog import contexts
from environments.catalog.models import Template
from environments.kinds.challenges.models import LIVE_STATES, Instance, OldFlag
from environments.kinds.sandboxes.models import Session
from environments.kinds.workspaces.models import LIVE, Environment
from environments.runs import output
from environments.runs.models import Run
from environments.snapshots.models import ENDED_STATES, Snapshot
from kimo.core.db.state_machine import StateMachine
from kimo.core.models import Change
from kimo.core.scheduling.tasks import enqueue, postponed_by_outages
from kimo.core.storage import objects, spool
from projects.webhooks import models as webhooks

HISTORY = timedelta(days=90)
EVER_CHANGING = ("environment", "volume", "node", "project", "webhook")
BATCH = 500
BATCHES_IN_A_TURN = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    """A row goes once it is `old`, and no row that protects it is left. Its trace goes with it."""

    old: Callable[[datetime], Q]
    """Given the time that is `after` ago."""
    after: timedelta = HISTORY
    first: Callable[[list[Any]], None] = lambda ids: None
    """What is outside the rows goes before them, so that none is left with no row to lead to it."""


def _ended(*states: str, **also: Any) -> Callable[[datetime], Q]:
    return lambda since: Q(state__in=states, created_at__lt=since, changed_at__lt=since, **also)


def _before(column: str, **also: Any) -> Callable[[datetime], Q]:
    return lambda since: Q(**{f"{column}__lt": since}, **also)


def _old_sessions(since: datetime) -> Q:
    """One whose final snapshot is kept stays too, for the session that will carry on from it."""
    kept = Snapshot.objects.filter(pk=OuterRef("final_snapshot_id"), state=Snapshot.State.READY)
    return Q(~Exists(kept), created_at__lt=since, ended_at__lt=since, due_at=None)


def _old_runs(since: datetime) -> Q:
    """A session's are kept as long as it is."""
    sessions = Session.objects.filter(_old_sessions(since), pk=OuterRef("workplace_id"))
    return Q(created_at__lt=since) & (Exists(sessions) | Q(ended_at__lt=since) & ~Q(workplace_kind="session"))


_old_environments = _ended("deleted", revision=0, due_at=None)


def _without_runs(old: Callable[[datetime], Q]) -> Callable[[datetime], Q]:
    return lambda since: Q(old(since), ~Exists(Run.objects.filter(workplace_id=OuterRef("pk"))))


def _old_manifests(since: datetime) -> Q:
    """Return the condition for manifests that are old, and that no environment or kept snapshot names."""
    in_use = Environment.objects.filter(LIVE, manifest_id=OuterRef("pk"))
    saved = Snapshot.objects.exclude(state__in=ENDED_STATES).filter(manifest_id=OuterRef("pk"))
    return Q(~Exists(in_use), ~Exists(saved), created_at__lt=since)


def _old_instances(since: datetime) -> Q:
    """A seat's name means its newest instance, so that one stays."""
    newer = Instance.objects.filter(seat=OuterRef("seat"), created_at__gt=OuterRef("created_at"))
    return _ended(*set(Instance.State.values) - set(LIVE_STATES), due_at=None)(since) & Q(Exists(newer))


def _old_changes(since: datetime) -> Q:
    """The latest change stays, since it explains the state."""
    later = Change.objects.filter(subject=OuterRef("subject"), id__gt=OuterRef("id"))
    return Q(Exists(later), kind__in=EVER_CHANGING, at__lt=since)


def _old_deliveries(since: datetime) -> Q:
    on_their_way = webhooks.Delivery.objects.filter(event=OuterRef("event"), state="pending")
    return Q(~Exists(on_their_way), event__created_at__lt=since)


def _old_events(since: datetime) -> Q:
    return Q(~Exists(webhooks.Delivery.objects.filter(event=OuterRef("pk"))), created_at__lt=since)


def _keep_flags(ids: list[str]) -> None:
    flags = Instance.objects.filter(pk__in=ids).values("flag_digest", "seat_id")
    OldFlag.objects.bulk_create((OldFlag(**flag) for flag in flags), ignore_conflicts=True)


def _remove_output(ids: list[str]) -> None:
    for run_id in ids:
        output.remove(run_id)


def _remove_sboms(ids: list[str]) -> None:
    for template in Template.objects.filter(pk__in=ids):
        for image in filter(lambda image: image.sbom, template.image_list):
            objects.delete(image.sbom)


# In this order, so that one turn frees what the next rule would remove.
RULES = {
    "runs.Run": Rule(_old_runs, first=_remove_output),
    "sandboxes.Session": Rule(_without_runs(_old_sessions)),
    "challenges.Instance": Rule(_old_instances, first=_keep_flags),
    "workspaces.Update": Rule(_ended("done", "failed")),
    "workspaces.Environment": Rule(_without_runs(_old_environments)),
    "snapshots.Snapshot": Rule(_ended("deleted", "error", due_at=None)),
    "workspaces.Manifest": Rule(_old_manifests, timedelta(days=1)),
    "volumes.Volume": Rule(_ended("deleted", "error", due_at=None)),
    "catalog.Template": Rule(_ended("failed", due_at=None), first=_remove_sboms),
    "catalog.LogPiece": Rule(_before("template__changed_at", template__state="deprecated")),
    "catalog.Context": Rule(contexts.unneeded_since, contexts.KEPT_UNUSED, first=contexts.remove_archives),
    "nodes.Node": Rule(_ended("retired", due_at=None)),
    "webhooks.Delivery": Rule(_old_deliveries, webhooks.KEPT_FOR),
    "webhooks.Event": Rule(_old_events, webhooks.KEPT_FOR),
    "webhooks.Webhook": Rule(_ended("deleted")),
    "projects.ApiKey": Rule(_before("revoked_at")),
    "billing.Stretch": Rule(_before("ended_at", due_at=None)),
    "core.Change": Rule(_old_changes),
    "admin.LogEntry": Rule(_before("action_time")),
    "core.IdempotentRequest": Rule(_before("created_at"), timedelta(days=1)),
    "core.Tries": Rule(_before("lapses_at"), timedelta()),
    "control.LoginLink": Rule(_before("expires_at"), timedelta()),
    "sessions.Session": Rule(_before("expire_date"), timedelta()),
}

# Every other table, by why it needs no rule.
UNRULED = {
    "The books are kept for good, so that each line of an invoice leads back to its usage": (
        *("billing.Invoice", "billing.Line", "billing.Usage", "billing.Spend", "billing.Credit"),
        *("billing.Price", "payments.Charge"),
    ),
    "A team's name and flags are theirs for good": ("challenges.Seat", "challenges.OldFlag"),
    "Its rows go with what they belong to": (
        *("webhooks.Attempt", "catalog.Finding", "snapshots.Block", "snapshots.Use", "snapshots.Hold"),
        *("pools.Pool", "pools.Spare", "ctfd.Launch"),
    ),
    "A message goes when it has been sent or given up": ("core.Email",),
    "It grows with tenants and their teams, and not with time": (
        *("projects.Organization", "projects.Project", "projects.Member", "auth.User", "auth.Group"),
        *("payments.Customer", "ctfd.Challenge", "core.Counter"),
    ),
    "It does not grow": ("core.Installation", "auth.Permission", "contenttypes.ContentType"),
}


@shared_task
def forget_old() -> None:
    """One turn. If that leaves some, it queues the next, so that no task is long."""
    spool.remove_abandoned()
    with postponed_by_outages("The removal of old updates"):
        # An environment and its latest updates protect each other.
        old = Environment.objects.filter(_old_environments(timezone.now() - HISTORY))
        old.exclude(last_update=None, publication=None).update(publication=None, last_update=None)
    has_more = False
    for label, rule in RULES.items():
        try:
            with postponed_by_outages(f"The removal of old rows of {label}"):
                model = apps.get_model(label)
                has_more |= all(_forget_batch(model, rule) == BATCH for _ in range(BATCHES_IN_A_TURN))
        except Exception:  # One table's trouble must not let the others grow.
            log.exception("Old rows of %s could not be removed", label)
    if has_more:
        enqueue(forget_old)


def _forget_batch(model: type[Model], rule: Rule) -> int:
    old = model._default_manager.filter(rule.old(timezone.now() - rule.after), *_unprotected(model))
    if ids := list(old.values_list("pk", flat=True)[:BATCH]):
        rule.first(ids)
        _delete(old, ids)
    return len(ids)


def _unprotected(model: type[Model]) -> list[Any]:
    fields: Any = model._meta.get_fields(include_hidden=True)
    return [
        ~Exists(each.related_model._default_manager.filter(**{each.field.name: OuterRef("pk")}))
        for each in fields
        if getattr(each, "on_delete", None) is PROTECT
    ]


@transaction.atomic
def _delete(old: QuerySet[Any], ids: Collection[Any]) -> None:
    """Only those that are still old."""
    held = list(
        old.filter(pk__in=ids).select_for_update(of=["self"]).order_by("pk").values_list("pk", flat=True)
    )
    if issubclass(old.model, StateMachine):
        Change.objects.filter(subject__in=held).delete()
    old.model._default_manager.filter(pk__in=held).delete()
