"""Deletes old rows by the apps' retention rules."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import PROTECT, Exists, Model, OuterRef, Q, QuerySet
from django.utils import timezone

from kimo.core.db.connections import log_errors
from kimo.core.db.state_machine import StateMachine
from kimo.core.models import Change
from kimo.core.scheduling.controllers import enqueue_reconcile
from kimo.core.storage import spool
from kimo.ops import hooks

HISTORY = timedelta(days=90)
BATCH = 500
MAX_BATCHES = 20

IsOld = Callable[[datetime], Q]
"""Takes a cutoff time, and returns the condition for the rows that are old by then."""


@dataclass(frozen=True)
class Rule:
    """A row is deleted, with its trace, once it is old and no foreign key protects it."""

    model: type[Model]
    is_old: IsOld
    keep_for: timedelta = HISTORY
    before_delete: Callable[[list[Any]], None] = lambda ids: None
    """Removes what the rows lead to, such as stored objects, while the rows still exist to retry that."""
    prepare: Callable[[datetime], None] = lambda cutoff: None
    """Clears foreign keys that would protect old rows for ever."""


def in_states(*states: str, **filters: Any) -> IsOld:
    """Return the condition for rows that have been in one of these final states since before the cutoff."""
    return lambda cutoff: Q(state__in=states, created_at__lt=cutoff, changed_at__lt=cutoff, **filters)


def older_than(column: str, **filters: Any) -> IsOld:
    return lambda cutoff: Q(**{f"{column}__lt": cutoff}, **filters)


def trace_rule(*models: type[StateMachine]) -> Rule:
    """Return a rule that trims the traces of long-lived objects, but keeps the latest change of each."""
    later = Change.objects.filter(subject=OuterRef("subject"), id__gt=OuterRef("id"))
    kinds = [model._meta.model_name for model in models]
    return Rule(Change, lambda cutoff: Q(Exists(later), kind__in=kinds, at__lt=cutoff))


def all_rules() -> list[Rule]:
    """Return every rule, those of later apps first, since their rows protect the rows of earlier ones."""
    return [rule for rules in reversed(hooks.find("RETENTION_RULES")) for rule in rules]


def delete_old(key: str = "", actor: str = "") -> None:
    """Apply each rule to a bounded number of rows, and queue another pass if that may have left some."""
    spool.remove_abandoned()
    has_more = False
    for rule in all_rules():
        with log_errors(f"The removal of old rows of {rule.model._meta.label}"):
            rule.prepare(timezone.now() - rule.keep_for)
            has_more |= all(delete_batch(rule) == BATCH for _ in range(MAX_BATCHES))
    if has_more:
        enqueue_reconcile("retention")


def delete_all(
    model: type[Model], before_delete: Callable[[list[Any]], None] = lambda ids: None, **filters: Any
) -> bool:
    """Delete a bounded number of the matching rows with their traces, and return whether none is left."""
    rule = Rule(model, lambda cutoff: Q(**filters), before_delete=before_delete)
    for _ in range(MAX_BATCHES):
        if delete_batch(rule) < BATCH:
            break
    return not model._default_manager.filter(**filters).exists()


def delete_batch(rule: Rule) -> int:
    """Delete up to BATCH old rows, and return how many were found."""
    is_old = rule.is_old(timezone.now() - rule.keep_for)
    old = rule.model._default_manager.filter(is_old, *_unprotected(rule.model))
    if ids := list(old.values_list("pk", flat=True)[:BATCH]):
        rule.before_delete(ids)
        _delete(old, ids)
    return len(ids)


def _unprotected(model: type[Model]) -> list[Any]:
    """Return conditions for the model's rows that no PROTECT foreign key points to."""
    fields: Any = model._meta.get_fields(include_hidden=True)
    return [
        ~Exists(each.related_model._default_manager.filter(**{each.field.name: OuterRef("pk")}))
        for each in fields
        if getattr(each, "on_delete", None) is PROTECT
    ]


@transaction.atomic
def _delete(old: QuerySet[Any], ids: Collection[Any]) -> None:
    """Lock those of `ids` that are still in `old`, and delete them with their traces."""
    rows = old.filter(pk__in=ids).select_for_update(of=["self"]).order_by("pk")
    locked = list(rows.values_list("pk", flat=True))
    if issubclass(old.model, StateMachine):
        Change.objects.filter(subject__in=locked).delete()
    old.model._default_manager.filter(pk__in=locked).delete()
