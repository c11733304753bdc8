"""State machines: django-fsm names the arrows, and the database picks the winner."""

import copy
import logging
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, ClassVar, Self

from django.db import models, transaction
from django.db.models import Q
from django.db.models.expressions import Combinable
from django.utils import timezone
from django_fsm import TransitionNotAllowed

from kimo.core import signals
from kimo.core.errors import InvalidTransition
from kimo.core.models import Change, Resource
from kimo.core.observability import logs, metric_totals
from kimo.core.scheduling import notifications

# What a transition method returns: the columns that change together with the state.
Columns = dict[str, Any]
Condition = Q | Combinable

log = logging.getLogger("kimo.change")


class StateMachine(Resource):
    """A subclass declares `state` as an FSMField, and its arrows with @transition."""

    transitional_states: ClassVar[tuple[str, ...]] = ()
    extra_events: ClassVar[tuple[str, ...]] = ()
    """The events that it makes without a change of state."""

    state: Any
    reason = models.TextField(blank=True, editable=False)
    changed_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        abstract = True

    def save(self, **kwargs: Any) -> None:
        if not self._state.adding and "state" in (kwargs.get("update_fields") or ["state"]):
            raise TypeError("save() would overwrite the state: name other update_fields, or use move().")
        super().save(**kwargs)

    @property
    def is_transitional(self) -> bool:
        """Whether `?wait` should go on waiting."""
        return self.state in self.transitional_states

    @property
    def trace(self) -> models.QuerySet[Change]:
        return Change.objects.filter(subject=self.pk).order_by("id")

    @property
    def change_kind(self) -> str:
        """The kind that its changes are recorded as, which is the first word of their events."""
        return str(self._meta.model_name)

    @classmethod
    def event_types(cls) -> list[str]:
        """Return the types of all events that such an object can make."""
        states = [value for value, _ in cls._meta.get_field("state").choices]  # type: ignore[union-attr]
        return [f"{cls._meta.model_name}.{name.lower()}" for name in (*states, *cls.extra_events)]

    def precondition(self) -> Q:
        """What must be as it was read for a write to count. The state alone may have left and come back."""
        return Q(state=self.state)

    def event_data(self) -> dict[str, Any] | None:
        """What its events say of it, `organization` included. None if its changes make no events."""
        raise NotImplementedError

    def save_new(self, *, reason: str, actor: str) -> Self:
        """Insert the object, with the first entry of its trace."""
        self.reason, self.changed_at = reason, timezone.now()
        with transaction.atomic(savepoint=False):
            self.save(force_insert=True)
            self._record(None, self.created_at, actor)
        return self

    def transition_to(
        self,
        transition: Callable[..., Columns | None],
        *where: Condition,
        reason: str,
        actor: str,
        **facts: Any,
    ) -> bool:
        """Take an arrow, passing it `facts`. False means that another writer came first."""
        source, moved = self.state, copy.copy(self)
        try:
            columns = transition(moved, **facts) or {}
        except TransitionNotAllowed:
            message = f"Cannot {transition.__name__} this {self._meta.verbose_name}: it is {source}."
            raise InvalidTransition(message) from None
        with transaction.atomic(savepoint=False):
            won = self.update_if_current(
                *where, state=moved.state, reason=reason, changed_at=timezone.now(), **columns
            )
            if won:
                self._record(source, moved.changed_at, actor)
                self.on_transition()
        return won

    def on_transition(self) -> None:
        """Called in the transaction of each arrow, for its one winner. The place to free what was held."""

    def retry_on_conflict(self, attempt: Callable[[], bool]) -> None:
        """For a caller who is owed an answer: after a lost race, read again and decide again."""
        for _ in range(10):
            if attempt():
                return
            self.refresh_from_db()
        raise InvalidTransition(f"This {self._meta.verbose_name} keeps changing. Try again.")

    def update_if_current(self, *where: Condition, **columns: Any) -> bool:
        """Write columns if the fence and `where` hold, and tell the other processes.

        A condition on another table must be an Exists. Given a join, Django moves the whole
        WHERE into a subquery, which PostgreSQL does not test again after waiting for the row.
        """
        if not type(self)._default_manager.filter(self.precondition(), *where, pk=self.pk).update(**columns):
            return False
        for name, value in columns.items():
            setattr(self, name, value)
        notifications.publish_change(self.pk)
        return True

    def _record(self, source: str | None, since: datetime, actor: str) -> None:
        change = Change.objects.create(
            kind=self.change_kind,
            subject=self.pk,
            source=source,
            target=self.state,
            at=self.changed_at,
            reason=self.reason,
            actor=actor,
        )
        signals.state_changed.send(type(self), instance=self, change=change, since=since)
        transaction.on_commit(partial(_report, change))


def _report(change: Change) -> None:
    metric_totals.add({("changes", change.kind, change.target): 1})
    transition = {"kind": change.kind, "from": change.source, "to": change.target}
    facts = logs.fields(object_id=change.subject, **transition, reason=change.reason, actor=change.actor)
    log.info("%s is %s", change.subject, change.target, extra=facts)
