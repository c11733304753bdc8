"""An invoice's lines, totals and parties, in one shape for drafts and finalized invoices."""

from dataclasses import dataclass
from decimal import Decimal

from django.conf import settings
from django.db.models import Sum

from billing import reports
from billing.models import Invoice, Line
from kimo.core import money


@dataclass(frozen=True)
class Statement:
    lines: list[Line]
    subtotal: Decimal
    credits: Decimal
    currency: str
    seller: str
    customer_name: str
    customer_details: str

    @property
    def total(self) -> Decimal:
        return self.subtotal - self.credits


# Finalizing copies these to the invoice's columns of the same names.
STORED_FIELDS = ("subtotal", "credits", "currency", "seller", "customer_name", "customer_details")


def get_statement(invoice: Invoice) -> Statement:
    """Return a finalized invoice's stored figures, or compute a draft's from its usage, saving nothing."""
    if not invoice.is_draft:
        return Statement(list(invoice.lines.all()), *(getattr(invoice, name) for name in STORED_FIELDS))
    # PostgreSQL adds the rows up, so that a million of them cost Kimo no memory.
    sums = invoice.usage.values_list("meter", "unit_price").annotate(Sum("quantity"))
    lines = []
    for meter, price, quantity in sorted(sums):
        amount = money.round_to_currency(money.EXACT.multiply(quantity, price))
        lines.append(Line(invoice=invoice, meter=meter, unit_price=price, quantity=quantity, amount=amount))
    subtotal, organization = sum((line.amount for line in lines), Decimal(0)), invoice.organization
    return Statement(
        lines,
        subtotal,
        credits=min(subtotal, reports.get_credit_balance(organization.pk)),
        currency=settings.CURRENCY,
        seller=settings.SELLER,
        customer_name=organization.name,
        customer_details=organization.billing_details,
    )
