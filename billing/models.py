"""Triggers reject changes to credits, credit notes, and a finalized invoice's figures, lines and usage."""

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
from kimo.core.db.schema import due_index, id_field
from kimo.core.db.state_machine import Columns, StateMachine
from kimo.core.models import Resource
from projects.models import MONEY_DIGITS, InProject, Organization

OWED_STATES = ("finalized", "past_due")
QUANTITY_DIGITS: dict[str, Any] = {"max_digits": 40, "decimal_places": meters.PLACES}
ROUNDED_DIGITS: dict[str, Any] = {"max_digits": 40, "decimal_places": 2}


class Price(Resource):
    """A meter's unit price, which applies until the next price of that meter starts."""

    id_prefix = "prc"

    meter = models.CharField(max_length=32)
    unit_price = models.DecimalField(**MONEY_DIGITS)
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
    """An organization's bill for one period. It collects usage while it is a draft."""

    class State(models.TextChoices):
        DRAFT = "draft"
        FINALIZED = "finalized"
        PAST_DUE = "past_due"
        PAID = "paid"
        VOID = "void"
        WRITTEN_OFF = "written_off"

    id_prefix = "inv"

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="invoices", db_index=False)
    state = FSMField(choices=State, default=State.DRAFT, editable=False)
    period_start = models.DateTimeField()
    period_end = models.DateTimeField()
    due_at = models.DateTimeField(null=True)
    """When a draft is to be finalized, or a finalized invoice's `charge_at` and after that its `pay_by`."""

    # These are set when the invoice is finalized.
    number = models.PositiveIntegerField(null=True, unique=True)
    finalized_at = models.DateTimeField(null=True)
    pay_by = models.DateTimeField(null=True)
    charge_at = models.DateTimeField(null=True)
    """The time before which no card is charged, so that staff can still void the invoice."""
    currency = models.CharField(max_length=3, blank=True)
    seller = models.TextField(blank=True)
    customer_name = models.TextField(blank=True)
    customer_details = models.TextField(blank=True)
    project_names = models.JSONField(default=dict)
    subtotal = models.DecimalField(**ROUNDED_DIGITS, default=0)
    credits = models.DecimalField(**ROUNDED_DIGITS, default=0)
    total = models.DecimalField(**ROUNDED_DIGITS, default=0)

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
        indexes = [
            due_index("invoice_due"),
            models.Index(fields=["id"], condition=Q(state="void"), name="invoice_void"),
        ]

    def __str__(self) -> str:
        return f"Invoice {self.number:06}" if self.number else f"Draft for {self.period_start:%B %Y}"

    @transition(state, source=State.DRAFT, target=State.FINALIZED)
    def finalize(self, **columns: Any) -> Columns:
        """Return the given columns, plus the deadlines that follow from their `finalized_at`."""
        pay_by = columns["finalized_at"] + timedelta(seconds=settings.PAYMENT_TERM_S)
        charge_at = columns["finalized_at"] + timedelta(seconds=settings.CHARGE_DELAY_S)
        due_at = charge_at if settings.STRIPE and settings.CHARGE_DELAY_S else pay_by
        return {**columns, "pay_by": pay_by, "charge_at": charge_at, "due_at": due_at}

    @transition(state, source=State.FINALIZED, target=State.PAST_DUE)
    def mark_past_due(self) -> Columns:
        return {"due_at": None}

    @transition(state, source=list(OWED_STATES), target=State.PAID)
    def pay(self) -> Columns:
        return {"due_at": None}

    @transition(state, source=State.FINALIZED, target=State.VOID)
    def void(self) -> Columns:
        return {"due_at": None}

    @transition(state, source=State.PAST_DUE, target=State.WRITTEN_OFF)
    def write_off(self) -> None: ...

    def event_data(self) -> dict[str, Any]:
        period = {"period_start": self.period_start, "period_end": self.period_end}
        total = None if self.is_draft else money.format_amount(self.total)
        owed = {"total": total, "currency": self.currency or None}
        return {"organization": self.organization_id, "number": self.number, **period, **owed}

    @property
    def is_draft(self) -> bool:
        return self.state == self.State.DRAFT

    @property
    def is_owed(self) -> bool:
        return self.state in OWED_STATES


class CreditNote(Resource):
    """Cancels what is owed on a past-due invoice. It is no payment, and adds nothing to the balance."""

    id_prefix = "crn"

    invoice = models.OneToOneField(Invoice, models.PROTECT, related_name="credit_note")
    number = models.PositiveIntegerField(unique=True)
    amount = models.DecimalField(**ROUNDED_DIGITS)
    reason = models.TextField()
    actor = models.TextField()

    def __str__(self) -> str:
        return f"Credit note {self.number:06}"


class Line(models.Model):
    """The sum of an invoice's usage at one meter and one unit price."""

    invoice = models.ForeignKey(Invoice, models.PROTECT, related_name="lines")
    meter = models.CharField(max_length=32)
    unit_price = models.DecimalField(**MONEY_DIGITS)
    quantity = models.DecimalField(**QUANTITY_DIGITS)
    amount = models.DecimalField(**ROUNDED_DIGITS)

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return self.meter

    @property
    def unit(self) -> str:
        return meters.get_unit(self.meter)


class BillingInterval(InProject):
    """A time in which a workload, snapshot or volume (the `subject`) is billable at one meter and size."""

    subject = id_field()
    name = models.TextField()
    meter = models.CharField(max_length=32)
    size_bytes = models.BigIntegerField()
    generation = models.PositiveIntegerField(null=True)
    """The generation of the pod whose running time a node's meter must report. None for storage."""
    started_at = models.DateTimeField()
    ends_by = models.DateTimeField(null=True)
    """When the subject expires. No later time is charged, even if Kimo is late to stop the subject."""
    ended_at = models.DateTimeField(null=True)
    due_at = models.DateTimeField(null=True)

    class Meta:
        db_table = "billing_stretch"
        constraints = [
            models.UniqueConstraint(fields=["subject"], condition=Q(ended_at=None), name="one_open_stretch")
        ]
        indexes = [
            models.Index(fields=["subject", "ended_at"], name="stretch_by_subject"),
            due_index("stretch_due"),
        ]

    def __str__(self) -> str:
        return f"{self.subject}: {self.meter}"

    def get_billable_end(self, now: datetime) -> datetime:
        """Return the earliest of the interval's end, its subject's expiry and `now`."""
        return min(filter(None, [self.ended_at, self.ends_by, now]))


class Usage(InProject):
    """A charged, continuous part of a billing interval: in one month, at one price, on one invoice.

    The row is extended as time passes. It copies the details of its subject and interval, which it outlives.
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
    subject = id_field()
    name = models.TextField()
    node = models.TextField(blank=True)
    """The node whose meter reported this time. Empty for storage."""
    meter = models.CharField(max_length=32)
    size_bytes = models.BigIntegerField()
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField()
    quantity = models.DecimalField(**QUANTITY_DIGITS)
    unit_price = models.DecimalField(**MONEY_DIGITS)

    class Meta:
        verbose_name_plural = "usage"
        # No index has `ended_at` or `quantity`, so that extending a row writes to no index.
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

    owner = id_field()
    month = models.DateTimeField()
    amount = models.DecimalField(max_digits=70, decimal_places=meters.PLACES + money.PLACES, default=0)
    notified_cap = models.DecimalField(**MONEY_DIGITS, null=True, db_column="told_of")
    """The spend cap that `notices_sent` refers to."""
    notices_sent = models.PositiveSmallIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["owner", "month"], name="one_spend")]

    def __str__(self) -> str:
        return f"{self.owner} in {self.month:%B %Y}"


class Credit(Resource):
    """An entry in an append-only ledger. The sum of an organization's entries is its credit balance."""

    id_prefix = "crd"

    organization = models.ForeignKey(Organization, models.PROTECT, related_name="credits")
    amount = models.DecimalField(**ROUNDED_DIGITS)
    reason = models.TextField()
    actor = models.TextField()
    invoice = models.ForeignKey(Invoice, models.PROTECT, null=True, related_name="+", db_index=False)

    def __str__(self) -> str:
        return money.format_with_currency(self.amount)
