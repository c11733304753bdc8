"""Triggers refuse any change to a closed invoice, its lines, its usage or a credit: see the migrations."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import F, Q
from django.utils import timezone
from django_fsm import FSMField, transition

from billing import meters
from kimo.core import money
from kimo.core.db.state_machine import Columns, StateMachine
from kimo.core.models import Resource
from projects.models import Organization, Project

OWED_STATES = ("finalized", "past_due")
TYPED: dict[str, Any] = {"max_digits": money.DIGITS, "decimal_places": money.PLACES}
MEASURED: dict[str, Any] = {"max_digits": 40, "decimal_places": meters.PLACES}
ROUNDED: dict[str, Any] = {"max_digits": 40, "decimal_places": 2}


class Price(Resource):
    """It holds until the next of its meter starts."""

    id_prefix = "prc"

    meter = models.CharField(max_length=32)
    unit_price = models.DecimalField(**TYPED)
    starts_at = models.DateTimeField()
    set_by = models.TextField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["meter", "starts_at"], name="one_price"),
            models.CheckConstraint(condition=Q(unit_price__gte=0), name="price_is_not_negative"),
        ]

    def __str__(self) -> str:
        return f"{self.meter} from {self.starts_at:%Y-%m-%d %H:%M} UTC"

    @property
    def has_started(self) -> bool:
        return self.starts_at <= timezone.now()


class Invoice(StateMachine):
    class State(models.TextChoices):
        DRAFT = "draft"
        FINALIZED = "finalized"
        PAST_DUE = "past_due"
        PAID = "paid"
        VOID = "void"

    id_prefix = "inv"

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="invoices", db_index=False)
    state = FSMField(choices=State, default=State.DRAFT, editable=False)
    period_start = models.DateTimeField()
    period_end = models.DateTimeField()
    due_at = models.DateTimeField(null=True)
    """When to look at it again."""

    # A draft has none of these.
    number = models.PositiveIntegerField(null=True, unique=True)
    finalized_at = models.DateTimeField(null=True)
    pay_by = models.DateTimeField(null=True)
    currency = models.CharField(max_length=3, blank=True)
    seller = models.TextField(blank=True)
    customer_name = models.TextField(blank=True)
    customer_details = models.TextField(blank=True)
    project_names = models.JSONField(default=dict)
    subtotal = models.DecimalField(**ROUNDED, default=0)
    credits = models.DecimalField(**ROUNDED, default=0)
    total = models.DecimalField(**ROUNDED, default=0)

    class Meta:
        permissions = [("void_invoice", "Can void invoice")]
        constraints = [
            models.UniqueConstraint(fields=["organization", "period_start"], name="one_invoice"),
            models.CheckConstraint(
                condition=Q(state="draft", number=None) | (~Q(state="draft") & Q(number__isnull=False)),
                name="numbered_once_closed",
            ),
            models.CheckConstraint(
                condition=Q(total=F("subtotal") - F("credits"), total__gte=0, credits__gte=0),
                name="invoice_adds_up",
            ),
        ]
        indexes = [models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="invoice_due")]

    def __str__(self) -> str:
        return f"Invoice {self.number:06}" if self.number else f"Draft for {self.period_start:%B %Y}"

    @transition(state, source=State.DRAFT, target=State.FINALIZED)
    def finalize(self, **copy: Any) -> Columns:
        pay_by = copy["finalized_at"] + timedelta(seconds=settings.PAYMENT_TERM_S)
        return {**copy, "pay_by": pay_by, "due_at": pay_by}

    @transition(state, source=State.FINALIZED, target=State.PAST_DUE)
    def lapse(self) -> Columns:
        return {"due_at": None}

    @transition(state, source=list(OWED_STATES), target=State.PAID)
    def pay(self) -> Columns:
        return {"due_at": None}

    @transition(state, source=State.FINALIZED, target=State.VOID)
    def void(self) -> Columns:
        return {"due_at": None}

    def event_data(self) -> dict[str, Any]:
        period = {"period_start": self.period_start, "period_end": self.period_end}
        owed = {
            "total": None if self.is_draft else money.written(self.total),
            "currency": self.currency or None,
        }
        return {"organization": self.organization_id, "number": self.number, **period, **owed}

    @property
    def is_draft(self) -> bool:
        return self.state == self.State.DRAFT

    @property
    def is_owed(self) -> bool:
        return self.state in OWED_STATES


class Line(models.Model):
    """All of an invoice's usage that has one meter and one price."""

    invoice = models.ForeignKey(Invoice, models.PROTECT, related_name="lines")
    meter = models.CharField(max_length=32)
    unit_price = models.DecimalField(**TYPED)
    quantity = models.DecimalField(**MEASURED)
    amount = models.DecimalField(**ROUNDED)

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return self.meter

    @property
    def unit(self) -> str:
        return meters.unit(self.meter)


class BillingInterval(models.Model):
    """A time for which a state machine calls something billed, at one meter and size."""

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="+", db_index=False)
    project = models.ForeignKey(Project, models.PROTECT, related_name="+", db_index=False)
    subject = models.CharField(max_length=32, db_collation="C")
    name = models.TextField()
    meter = models.CharField(max_length=32)
    size_bytes = models.BigIntegerField()
    generation = models.PositiveIntegerField(null=True)
    """Of the pod that a node's meter must confirm. None for what has no pod."""
    started_at = models.DateTimeField()
    ends_by = models.DateTimeField(null=True)
    """Its subject's expiry, which counts even if Kimo is late to act on it."""
    ended_at = models.DateTimeField(null=True)
    due_at = models.DateTimeField(null=True)

    class Meta:
        db_table = "billing_stretch"
        constraints = [
            models.UniqueConstraint(fields=["subject"], condition=Q(ended_at=None), name="one_open_stretch")
        ]
        indexes = [
            models.Index(fields=["subject", "ended_at"], name="stretch_by_subject"),
            models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="stretch_due"),
        ]

    def __str__(self) -> str:
        return f"{self.subject}: {self.meter}"

    def end_as_of(self, now: datetime) -> datetime:
        return min(filter(None, [self.ended_at, self.ends_by, now]))


class Usage(models.Model):
    """An unbroken part of a stretch that is charged: in one month, at one price, on one invoice.

    It grows in place, and holds all that explains it, since it outlasts its subject and its stretch.
    """

    interval = models.ForeignKey(
        BillingInterval,
        models.DO_NOTHING,
        related_name="+",
        db_column="stretch_id",
        db_index=False,
        db_constraint=False,
    )
    invoice = models.ForeignKey(Invoice, models.PROTECT, related_name="usage", db_index=False)
    organization = models.ForeignKey(Organization, models.PROTECT, related_name="+", db_index=False)
    project = models.ForeignKey(Project, models.PROTECT, related_name="+", db_index=False)
    subject = models.CharField(max_length=32, db_collation="C")
    name = models.TextField()
    node = models.TextField(blank=True)
    """Whose meter confirmed it."""
    meter = models.CharField(max_length=32)
    size_bytes = models.BigIntegerField()
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField()
    quantity = models.DecimalField(**MEASURED)
    unit_price = models.DecimalField(**TYPED)

    class Meta:
        verbose_name_plural = "usage"
        # None holds a column that grows, so that growing writes to no index.
        indexes = [
            models.Index(fields=["invoice", "id"], name="usage_by_invoice"),
            models.Index(fields=["subject", "interval"], name="usage_by_subject"),
            models.Index(fields=["organization", "started_at"], name="usage_by_org"),
        ]

    def __str__(self) -> str:
        return f"{self.subject}: {self.meter}"

    @property
    def amount(self) -> Decimal:
        return money.EXACT.multiply(self.quantity, self.unit_price)


class Spend(models.Model):
    """An organization's or a project's usage in one month, added up so that a cap is cheap to check."""

    owner = models.CharField(max_length=32, db_collation="C")
    month = models.DateTimeField()
    amount = models.DecimalField(max_digits=70, decimal_places=meters.PLACES + money.PLACES, default=0)
    told_of = models.DecimalField(**TYPED, null=True)
    """The cap that `notices_sent` is about."""
    notices_sent = models.PositiveSmallIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["owner", "month"], name="one_spend")]

    def __str__(self) -> str:
        return f"{self.owner} in {self.month:%B %Y}"


class Credit(Resource):
    """An entry in a ledger. Their sum is the organization's balance."""

    id_prefix = "crd"

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="credits")
    amount = models.DecimalField(**ROUNDED)
    reason = models.TextField()
    actor = models.TextField()
    invoice = models.ForeignKey(Invoice, models.PROTECT, null=True, related_name="+", db_index=False)

    def __str__(self) -> str:
        return money.shown(self.amount)
