"""State machines: django-fsm declares the transitions, and a conditional update decides any race."""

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
    """A model with a state. A subclass declares `state` as an FSMField, and methods with @transition."""

    transitional_states: ClassVar[tuple[str, ...]] = ()
    extra_events: ClassVar[tuple[str, ...]] = ()
    """The names of the events that it makes without a transition."""

    state: Any
    reason = models.TextField(blank=True, editable=False)
    changed_at = models.DateTimeField(default=timezone.now, editable=False)

    class Meta:
        abstract = True

    def save(self, **kwargs: Any) -> None:
        """Save the row. Raises TypeError if that would write the state of a row that already exists."""
        if not self._state.adding and "state" in (kwargs.get("update_fields") or ["state"]):
            raise TypeError("save() would overwrite the state: pass update_fields, or use transition_to().")
        super().save(**kwargs)

    @property
    def is_transitional(self) -> bool:
        """Return whether the object is on its way to another state, so that `?wait` keeps waiting."""
        return self.state in self.transitional_states

    @property
    def trace(self) -> models.QuerySet[Change]:
        """Return the object's recorded transitions, oldest first."""
        return Change.objects.filter(subject=self.pk).order_by("id")

    @property
    def change_kind(self) -> str:
        """Return the kind under which its transitions are recorded, which begins its event types."""
        return str(self._meta.model_name)

    @classmethod
    def event_types(cls) -> list[str]:
        """Return the types of all events that such an object can make."""
        states = [value for value, _ in cls._meta.get_field("state").choices]  # type: ignore[union-attr]
        return [f"{cls._meta.model_name}.{name.lower()}" for name in (*states, *cls.extra_events)]

    def precondition(self) -> Q:
        """Return the condition that the row is as it was read, which every conditional update requires.

        A subclass whose state can leave and come back adds a column that tells the two times apart.
        """
        return Q(state=self.state)

    def event_data(self) -> dict[str, Any] | None:
        """Return the payload of the object's events, with `organization`, or None if it makes no events."""
        raise NotImplementedError

    def save_new(self, *, reason: str, actor: str) -> Self:
        """Insert the object, with the first entry of its trace."""
        self.reason, self.changed_at = reason, timezone.now()
        with transaction.atomic(savepoint=False):
            self.save(force_insert=True)
            self._record_change(None, self.created_at, actor)
        return self

    def transition_to(
        self,
        transition: Callable[..., Columns | None],
        *where: Condition,
        reason: str,
        actor: str,
        **arguments: Any,
    ) -> bool:
        """Call the transition method with `arguments`, and write and record its new state and columns.

        Returns False, changing nothing, if the precondition or `where` no longer holds. Raises
        InvalidTransition if the state that was read does not allow the transition.
        """
        source, draft = self.state, copy.copy(self)
        try:
            columns = transition(draft, **arguments) or {}
        except TransitionNotAllowed:
            verb = transition.__name__.replace("_", " ")
            message = f"Cannot {verb} this {self._meta.verbose_name}: it is {source}."
            raise InvalidTransition(message) from None
        with transaction.atomic(savepoint=False):
            won = self.update_if_current(
                *where, state=draft.state, reason=reason, changed_at=timezone.now(), **columns
            )
            if won:
                self._record_change(source, draft.changed_at, actor)
                self.on_transition()
        return won

    def transition_with_retry(self, transition: Callable[..., Any], *, reason: str, actor: str) -> None:
        """Make the transition, again after each lost race. Raises InvalidTransition if it is not allowed."""
        self.retry_on_conflict(lambda: self.transition_to(transition, reason=reason, actor=actor))

    def on_transition(self) -> None:
        """React to a transition, in its transaction. A subclass releases counters and the like here."""

    def retry_on_conflict(self, attempt: Callable[[], bool]) -> None:
        """Call `attempt` until it returns True, reloading the row after each lost race.

        Raises InvalidTransition after ten attempts.
        """
        for _ in range(10):
            if attempt():
                return
            self.refresh_from_db()
        raise InvalidTransition(f"This {self._meta.verbose_name} keeps changing. Try again.")

    def update_if_current(self, *where: Condition, **columns: Any) -> bool:
        """Write the columns if the precondition and `where` hold, and return whether they were written.

        A condition on another table must be an Exists. Given a join, Django moves the whole WHERE into a
        subquery, which PostgreSQL does not test again after waiting for the row.
        """
        if not type(self)._default_manager.filter(self.precondition(), *where, pk=self.pk).update(**columns):
            return False
        for name, value in columns.items():
            setattr(self, name, value)
        notifications.publish_change(self.pk)
        return True

    def _record_change(self, source: str | None, since: datetime, actor: str) -> None:
        """Add the transition from `source` to the trace and send `state_changed`. Needs a transaction."""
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
        transaction.on_commit(partial(_log_change, change))


def _log_change(change: Change) -> None:
    """Count a committed transition in the metrics, and log it."""
    metric_totals.add({("changes", change.kind, change.target): 1})
    transition = {"kind": change.kind, "from": change.source, "to": change.target}
    extra = logs.fields(object_id=change.subject, **transition, reason=change.reason, actor=change.actor)
    log.info("%s is %s", change.subject, change.target, extra=extra)
