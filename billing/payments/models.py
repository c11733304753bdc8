from typing import Any

from django.db import models
from django.db.models import Q
from django.utils import timezone
from django_fsm import FSMField, transition

from billing.models import Invoice
from kimo.core import money
from kimo.core.db.schema import due_index
from kimo.core.db.state_machine import Columns, StateMachine
from projects.models import Organization


class Customer(models.Model):
    """An organization as Stripe knows it. Kimo never sees a card's number."""

    organization = models.OneToOneField(Organization, models.PROTECT, primary_key=True, related_name="+")
    stripe_id = models.TextField(unique=True)
    payment_method = models.TextField(blank=True)
    card: Any = models.JSONField(null=True)
    """The card's brand, last digits and expiry."""
    card_changed_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.stripe_id


class Charge(StateMachine):
    """One attempt to collect an invoice. It is one PaymentIntent, which can take money only once."""

    class State(models.TextChoices):
        PENDING = "pending"
        SUCCEEDED = "succeeded"
        FAILED = "failed"

    id_prefix = "chg"
    transitional_states = (State.PENDING,)

    invoice = models.ForeignKey(Invoice, models.PROTECT, related_name="charges")
    state = FSMField(choices=State, default=State.PENDING, editable=False)
    stripe_customer = models.TextField()
    payment_method = models.TextField()
    payment_intent = models.TextField(blank=True, db_index=True)
    """The intent's id is stored before the intent is confirmed. While it is empty, no money has moved."""
    round = models.PositiveIntegerField(default=0)
    """Part of each idempotency key. It goes up after a 5xx, which Stripe would repeat for the same key."""
    due_at = models.DateTimeField(null=True, default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["invoice"], condition=~Q(state="failed"), name="one_charge")
        ]
        indexes = [due_index("charge_due")]

    @transition(state, source=State.PENDING, target=State.SUCCEEDED)
    def succeed(self) -> Columns:
        return {"due_at": None}

    @transition(state, source=State.PENDING, target=State.FAILED)
    def fail(self) -> Columns:
        return {"due_at": None}

    def precondition(self) -> Q:
        return super().precondition() & Q(payment_intent=self.payment_intent)

    def event_data(self) -> dict[str, Any]:
        owed = {"amount": money.format_amount(self.invoice.total), "currency": self.invoice.currency}
        return {"organization": self.invoice.organization_id, "invoice": self.invoice_id, **owed}
