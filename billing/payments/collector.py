"""Takes a charge to its end. It reads what Stripe has, and so can run twice, late or after any crash."""

from contextlib import suppress

from django.conf import settings

from billing import lifecycle as invoices
from billing.payments import provider
from billing.payments.models import Charge, Customer
from kimo.core import money
from kimo.core.errors import Unavailable

ACTOR = "stripe"


def collect(charge: Charge) -> None:
    if not settings.STRIPE:
        _fail(charge, "Stripe's keys have been removed. Its dashboard shows whether this was paid")
        return
    try:
        if charge.payment_intent or _create_intent(charge):
            _follow_intent(charge)
    except provider.Refused as refusal:
        _fail(charge, refusal.message)
    except Unavailable as outage:
        charge.amend(
            reason=outage.message.rstrip("."), round=charge.round + isinstance(outage, provider.Faltered)
        )


def _create_intent(charge: Charge) -> bool:
    """False if the charge has been called off meanwhile. Then the intent is never confirmed."""
    customer = Customer.objects.get(organization=charge.invoice.organization_id)
    smallest_units = int(charge.invoice.total.scaleb(money.places(charge.invoice.currency)))
    intent_id = provider.create_intent(charge, customer.stripe_id, smallest_units)
    return charge.amend(payment_intent=intent_id, reason="Stripe has been asked")


def _follow_intent(charge: Charge) -> None:
    intent, refusal = provider.read_intent(charge), ""
    if intent.status == "requires_confirmation":
        try:
            provider.confirm(charge)
        except provider.Refused as error:  # It may also mean that another process has confirmed it.
            refusal = error.message
        intent = provider.read_intent(charge)
    if intent.status == "requires_action" or (refusal and intent.status == "requires_confirmation"):
        with suppress(provider.Refused):
            provider.cancel(charge)  # So that it cannot take money after Kimo has given it up.
        refusal = refusal or "The bank wants its holder to approve it. Save the card again"
        intent = provider.read_intent(charge)
    if intent.status == "succeeded":
        _succeed(charge)
    elif intent.status in ("requires_payment_method", "canceled"):
        _fail(charge, intent.problem or refusal or "It was cancelled at Stripe", is_declined=True)
    else:
        charge.amend(reason=f"Stripe says: {intent.status}")


def _succeed(charge: Charge) -> None:
    with invoices.holding(charge.invoice):
        if charge.move(Charge.succeed, reason="The card has been charged", actor=ACTOR):
            invoices.pay(charge.invoice, reason=f"Paid by card, {charge.payment_intent}", actor=ACTOR)


def _fail(charge: Charge, reason: str, *, is_declined: bool = False) -> None:
    with invoices.holding(charge.invoice):
        if charge.move(Charge.fail, reason=reason.rstrip("."), actor=ACTOR) and is_declined:
            invoices.lapse(charge.invoice, reason=f"Its charge failed. {charge.reason}", actor=ACTOR)
