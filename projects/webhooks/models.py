from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import Func, Q, Value
from django.utils import timezone
from django_fsm import FSMField, transition
from rest_framework.utils.encoders import JSONEncoder

from kimo.core import crypto
from kimo.core.db import counters
from kimo.core.db.schema import id_field, newest_first_index, optional_id_field
from kimo.core.db.state_machine import Columns, StateMachine
from kimo.core.models import Resource
from kimo.core.scheduling.leases import Leased
from projects.access import MinRole, Scope, find_people
from projects.models import Organization, Project

EVENT_RETENTION = timedelta(days=30)
AUDIT_RETENTION = timedelta(days=400)
DEFAULT_SECRET_OVERLAP_S = 24 * 3600.0
PING = "webhook.ping"


class Event(Resource):
    """A record of something that happened. It is written in the same transaction, and never changed."""

    id_prefix = "evt"
    ownership_column = "workload_id"

    sequence = models.BigIntegerField(
        db_default=Func(Value("event_sequence"), function="nextval"), unique=True
    )
    """It is assigned while the subject's row is locked, so the events of one subject are in order."""
    organization = models.ForeignKey(
        Organization, models.PROTECT, null=True, related_name="+", db_index=False
    )
    """None for an event that only staff may see."""
    project = models.ForeignKey(Project, models.PROTECT, null=True, related_name="+", db_index=False)
    subject = id_field()
    workload_id = optional_id_field(db_collation="C")
    """The workload that the subject is or belongs to, if that can be personal."""
    type = models.CharField(max_length=64)
    is_audit = models.BooleanField("audit", default=False, db_default=False)
    """Whether it records who did something, and so is kept for AUDIT_RETENTION."""
    data = models.JSONField(encoder=JSONEncoder)

    class Meta:
        indexes = [
            models.Index(fields=["organization", "sequence"], name="event_by_org"),
            models.Index(fields=["project", "sequence"], name="event_by_project"),
            models.Index(fields=["subject", "sequence"], name="event_by_subject"),
            models.Index(fields=["created_at"], name="event_age"),
        ]

    def __str__(self) -> str:
        return self.type


class Webhook(Leased):
    """An organization's endpoint, and the patterns of the event types that it subscribes to."""

    class State(models.TextChoices):
        ENABLED = "enabled"
        DISABLED = "disabled"
        DELETED = "deleted"

    id_prefix = "whk"
    lease_duration = timedelta(seconds=3)

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="webhooks")
    project = models.ForeignKey(Project, models.PROTECT, null=True, blank=True, related_name="+")
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    """The member who chose its URL, if one did. It receives only what they may see."""
    url = models.TextField("URL")
    events = models.JSONField()
    description = models.TextField(blank=True)
    state = FSMField(choices=State, default=State.ENABLED, editable=False)
    sealed_secret = models.TextField()
    sealed_old_secret = models.TextField(blank=True)
    old_secret_until = models.DateTimeField(null=True)
    lease = models.PositiveIntegerField(default=0, db_default=0)
    """One courier thread at a time sends to it, so that a slow receiver ties up no more than one."""
    leased_until = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.url

    @transition(state, source=State.ENABLED, target=State.DISABLED)
    def disable(self) -> None: ...

    @transition(state, source=State.DISABLED, target=State.ENABLED)
    def enable(self) -> None: ...

    @transition(state, source=[State.ENABLED, State.DISABLED], target=State.DELETED)
    def remove(self) -> Columns:
        return {"sealed_secret": "", "sealed_old_secret": "", "old_secret_until": None}

    def precondition(self) -> Q:
        """Return the condition on the state alone: the lease guards sending, and not its owner's changes."""
        return Q(state=self.state)

    def event_data(self) -> dict[str, Any]:
        """Return what the webhook's own events say of it. The URL is left out, as it may contain a token."""
        return {
            "organization": self.organization_id,
            "description": self.description,
            "enabled": self.enabled,
        }

    def on_transition(self) -> None:
        if self.state == self.State.DELETED:
            counters.decrement(self.counter_name)

    def subscribes_to(self, event: Event) -> bool:
        """Return whether the event matches the project and patterns. Pings and its own events never do."""
        if self.project_id not in (None, event.project_id) or event.subject == self.pk or event.type == PING:
            return False
        return any(fnmatchcase(event.type, pattern) for pattern in self.events)

    def may_receive(self, event: Event) -> bool:
        """Return whether the webhook's member, if it has one, may see the event."""
        if self.user_id is None:
            return True
        if not self.user_scope.grants:
            return False
        return not event.workload_id or self.user_scope.covers(
            self.organization_id, event.project_id or "", find_people(event.workload_id)
        )

    @cached_property
    def user_scope(self) -> Scope:
        """The scope of the webhook's member in its organization. It is empty if they may have no webhook."""
        scope = Scope.for_user(self.user).with_role(MinRole.MEMBER) if self.user else Scope("")
        return replace(
            scope, grants=tuple(each for each in scope.grants if each.organization_id == self.organization_id)
        )

    @property
    def counter_name(self) -> str:
        """Return the name of the counter that limits the number of the organization's webhooks."""
        return f"webhooks/{self.organization_id}"

    @property
    def enabled(self) -> bool:
        return self.state == self.State.ENABLED

    @property
    def signing_secrets(self) -> list[str]:
        """Return the secrets that sign requests, newest first. Raises SecretUnreadable for the newest."""
        secrets = [crypto.unseal(self.sealed_secret, self.pk)]
        if self.old_secret_until and self.old_secret_until > timezone.now():
            with suppress(crypto.SecretUnreadable):  # A rotation must recover from a lost KIMO_SECRET_KEY.
                secrets.append(crypto.unseal(self.sealed_old_secret, self.pk))
        return secrets


class Delivery(StateMachine):
    """One event on its way to one webhook."""

    class State(models.TextChoices):
        PENDING = "pending"
        SUCCEEDED = "succeeded"
        FAILED = "failed"

    id_prefix = "dlv"
    ownership_column = "event__workload_id"
    transitional_states = (State.PENDING,)

    webhook = models.ForeignKey(Webhook, models.PROTECT, related_name="deliveries", db_index=False)
    event = models.ForeignKey(Event, models.CASCADE, related_name="deliveries")
    state = FSMField(choices=State, default=State.PENDING, editable=False)
    attempt_count = models.PositiveIntegerField("attempts", default=0)
    due_at = models.DateTimeField("next attempt", null=True, default=timezone.now)
    is_counted = models.BooleanField(default=True, db_column="counts")
    """Whether the circuit breaker counts the outcome. It ignores pings and abandoned deliveries."""

    class Meta:
        verbose_name_plural = "deliveries"
        indexes = [
            newest_first_index("webhook", name="delivery_list"),
            models.Index(fields=["due_at"], condition=Q(state="pending"), name="delivery_due"),
            models.Index(fields=["webhook", "due_at"], condition=Q(state="pending"), name="delivery_queue"),
            models.Index(fields=["webhook", "state", "changed_at"], name="delivery_record"),
        ]

    @transition(state, source=State.PENDING, target=State.SUCCEEDED)
    def succeed(self) -> Columns:
        return {"due_at": None, "attempt_count": self.attempt_count + 1}

    @transition(state, source=State.PENDING, target=State.FAILED)
    def fail(self) -> Columns:
        return {"due_at": None, "attempt_count": self.attempt_count + 1}

    @transition(state, source=State.PENDING, target=State.FAILED)
    def abandon(self) -> Columns:
        return {"due_at": None, "is_counted": False}

    def precondition(self) -> Q:
        return Q(state=self.state, attempt_count=self.attempt_count)

    def event_data(self) -> None:
        return None


class Attempt(models.Model):
    """One HTTP request of a delivery, and its response. The request's body is the event."""

    delivery = models.ForeignKey(Delivery, models.CASCADE, related_name="attempts")
    at = models.DateTimeField(default=timezone.now)
    url = models.TextField()
    request_headers = models.JSONField(default=dict)
    status = models.PositiveSmallIntegerField(null=True)
    response_headers = models.JSONField(default=dict)
    response_body = models.TextField(blank=True)
    error = models.TextField(blank=True)
    duration_ms = models.PositiveIntegerField(default=0)

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return self.error or f"The receiver returned {self.status}"

    @property
    def request(self) -> str:
        """Return the request line and headers as text, for the console."""
        return _format_head(f"POST {self.url}", self.request_headers)

    @property
    def response(self) -> str:
        """Return the response's status, headers and body as text, or an empty string if none came."""
        if not self.status:
            return ""
        return f"{_format_head(str(self.status), self.response_headers)}\n\n{self.response_body}"

    @property
    def succeeded(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


def _format_head(first_line: str, headers: dict[str, str]) -> str:
    return "\n".join([first_line, *map(": ".join, sorted(headers.items()))])


def get_due_deliveries() -> models.QuerySet[Delivery]:
    return Delivery.objects.filter(state=Delivery.State.PENDING, due_at__lte=timezone.now())
