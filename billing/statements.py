"""What an invoice says. A closed one has its own copy, and a draft's is worked out as of now."""

from dataclasses import dataclass
from decimal import Decimal

from django.conf import settings
from django.db.models import Sum

from billing import credits
from billing.models import Invoice, Line
from kimo.core import money


@dataclass(frozen=True)
class Statement:
    invoice: Invoice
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


COPIED = ("subtotal", "credits", "currency", "seller", "customer_name", "customer_details")


def statement_of(invoice: Invoice) -> Statement:
    if not invoice.is_draft:
        return Statement(invoice, list(invoice.lines.all()), *(getattr(invoice, name) for name in COPIED))
    # PostgreSQL adds the rows up, so that a million of them cost Kimo no memory.
    sums = invoice.usage.values_list("meter", "unit_price").annotate(Sum("quantity"))
    lines = [
        Line(
            invoice=invoice,
            meter=meter,
            unit_price=price,
            quantity=quantity,
            amount=money.rounded(money.EXACT.multiply(quantity, price)),
        )
        for meter, price, quantity in sorted(sums)
    ]
    subtotal, organization = sum((line.amount for line in lines), Decimal(0)), invoice.organization
    return Statement(
        invoice,
        lines,
        subtotal,
        credits=min(subtotal, credits.balance(organization.pk)),
        currency=settings.CURRENCY,
        seller=settings.SELLER,
        customer_name=organization.name,
        customer_details=organization.billing_details,
    )
